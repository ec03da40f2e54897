BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('0cc39ddfe821f4e2a94e27b7616080e9','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('0a4df7239b98019b3b8b33bc77de15c9','buried',16777217,NULL);
COMMIT;
