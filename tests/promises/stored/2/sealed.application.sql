BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('fe3c3016a415d9ca752051b2d11e2e27','committed',16777217,'"532f25b6a33f:ftLNI74jLA/st7JaP28ZRfHXteO0Aihz0IeVjb0LNizMo+OY/kY2Azw="');
INSERT INTO "perdure_step_results" VALUES('3ff0c9143fada075952d70750a63ff6b','buried',16777217,NULL);
COMMIT;
