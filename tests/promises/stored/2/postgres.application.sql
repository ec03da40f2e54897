BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('3e69ce2701e315cef81188eca086c3ae','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('58795a3d847214a45ee35b4abe313d52','buried',16777217,NULL);
COMMIT;
