"""The PostgreSQL store: one database, shared by many machines."""
