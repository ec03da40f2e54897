BEGIN TRANSACTION;
CREATE TABLE ledger (run_id text);
INSERT INTO "ledger" VALUES('committed');
CREATE TABLE perdure_step_results (
    key text NOT NULL PRIMARY KEY, run_id text NOT NULL, fence bigint NOT NULL, result text);
INSERT INTO "perdure_step_results" VALUES('cd813cbdeed48eab9ecbdedcaa1ad83c','committed',16777217,'"532f25b6a33f:WdgVheM7Pa4GAAfIq8XZTCaQgllS/homfj2j2HgIoczn0p9Qqwx/dWI="');
INSERT INTO "perdure_step_results" VALUES('c9d8d08d32eeb8636a459a7815499913','buried',16777217,NULL);
COMMIT;
