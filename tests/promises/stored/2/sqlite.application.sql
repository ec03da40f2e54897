BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('be7da64d27ad491bedc36a4f7ce04d86','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('3453fe86dd8642d92d608c21cc5d5626','buried',16777217,NULL);
COMMIT;
