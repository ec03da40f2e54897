BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('c224fe0868afdfaa97f117ecfd889d78','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('7e5870f14b398126d3a7a73c525e911d','buried',16777217,NULL);
COMMIT;
