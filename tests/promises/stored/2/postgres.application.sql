BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('83176f2f66e5d866f2e5a0e30a16f654','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('ccaf967734e035b7fe2cf7207409ec4c','buried',16777217,NULL);
COMMIT;
