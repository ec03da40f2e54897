BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('0f7b9f5c5e1a468c882b6aa098a20553','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('36642a901df312c28010efaedf8c9568','buried',16777217,NULL);
COMMIT;
