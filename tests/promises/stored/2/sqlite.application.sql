BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('ddf25797bc09a65255ea29cf9f72efc5','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('109092910c956ab6a83388e3df1d8a35','buried',16777217,NULL);
COMMIT;
