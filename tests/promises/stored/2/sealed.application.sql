BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('de0b01e7926d928e5f70df0e13871535','committed',16777217,'"532f25b6a33f:ne+j/+A2LHfop/zkaje79cJCe62E+giL751oUaBB5hwBDXSWZ5kVKtE="');
INSERT INTO "perdure_step_results" VALUES('7727b69b1363ff90f2de6c8bb28fb351','buried',16777217,NULL);
COMMIT;
