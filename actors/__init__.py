"""The actors that carry runs: mailbox, run actor, storage actor, directory and sweeper."""
