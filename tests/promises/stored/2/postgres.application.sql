BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('25d620a5c6c219e26718dd3a7da7fe1b','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('516b5dfa3ded49cb63b82d6c653f43c6','buried',16777217,NULL);
COMMIT;
