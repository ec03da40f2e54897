BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('22790e17d017583afeb3397de2191d28','committed',16777217,'{"value":250}');
INSERT INTO "perdure_step_results" VALUES('176a2344a660fb0101c415c676a12798','buried',16777217,NULL);
COMMIT;
