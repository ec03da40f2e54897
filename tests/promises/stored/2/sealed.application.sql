BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('9c72a3cfcf9cb335b4edc3a7da0fb2e1','committed',16777217,'"532f25b6a33f:91sNGP9rLMmuZwNWhAoZ6fdM2d4ch/E/dDgqT6nww+5qnwMn/5C8y+g="');
INSERT INTO "perdure_step_results" VALUES('8004b343ee339389921e6de4fd7c32e6','buried',16777217,NULL);
COMMIT;
