BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('e3c90638931d663fe930fea734b7c0c2','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('e7e83a1338ed0b7687797a7d89a085fc','buried',16777217,NULL);
COMMIT;
