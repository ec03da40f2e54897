BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('6592efb47c6c366e2072d3ea2bb74ac0','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('eb231dd6782820e9adc0c214a75149d2','buried',16777217,NULL);
COMMIT;
