BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('0b8d811e3588ad96ad6db1a867bdc2e6','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('07a4d7254ce3ba1fa3eddf4018014448','buried',16777217,NULL);
COMMIT;
