-- Schema version 2 with a job in every state. Never edit it: every later release must open it.
CREATE TABLE `v2_activity` (
  `started_at` bigint(20) NOT NULL,
  `reporter` binary(16) NOT NULL,
  `finished` bigint(20) NOT NULL,
  `failed` bigint(20) NOT NULL,
  `backlog_age` bigint(20) NOT NULL,
  PRIMARY KEY (`started_at`,`reporter`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `v2_activity` VALUES
(1799472730000000,0x01A2F8EEEF267525B5418078B963E592,1,0,8866);
CREATE TABLE `v2_admissions` (
  `queue` varbinary(200) NOT NULL,
  `tenant` varbinary(200) NOT NULL,
  `admitted_at` bigint(20) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  `unindexed` tinyint(4) NOT NULL DEFAULT 0,
  PRIMARY KEY (`queue`,`tenant`,`admitted_at`),
  KEY `expiry` (`queue`,`expires_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_inbox` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `job_type` varchar(200) NOT NULL CHECK (`job_type` <> ''),
  `payload` mediumtext NOT NULL CHECK (octet_length(`payload`) <= 8388608 and if(octet_length(`payload`) - octet_length(replace(replace(`payload`,'[',''),'{','')) > 31,1,json_valid(`payload`))),
  `queue` varchar(200) NOT NULL DEFAULT 'default' CHECK (`queue` <> ''),
  `priority` int(11) NOT NULL DEFAULT 0,
  `due_at` double DEFAULT NULL CHECK (`due_at` between 0 and 32503680000),
  `retry` text DEFAULT NULL,
  `exclusive_key` varchar(200) DEFAULT NULL,
  `unique_key` varchar(200) DEFAULT NULL,
  `business_key` varchar(200) DEFAULT NULL,
  `metadata` text DEFAULT NULL CHECK (`metadata` is null or json_valid(`metadata`)),
  `tenant` text DEFAULT NULL,
  PRIMARY KEY (`seq`)
) ENGINE=InnoDB AUTO_INCREMENT=2 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_instances` (
  `id` binary(16) NOT NULL,
  `name` varchar(200) NOT NULL,
  `job_types` mediumtext NOT NULL,
  `tasks` mediumtext NOT NULL,
  `queues` mediumtext NOT NULL,
  `schedulers` mediumtext NOT NULL,
  `workload` mediumtext NOT NULL,
  `adopts` bigint(20) NOT NULL,
  `mail` bigint(20) NOT NULL DEFAULT 0,
  `started_at` bigint(20) NOT NULL,
  `seen_at` bigint(20) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  `schema_version` bigint(20) NOT NULL DEFAULT 1,
  PRIMARY KEY (`id`),
  CONSTRAINT `tables need fusee 0.2.0 or later, stop this instance 1495D9A4` CHECK (`schema_version` >= 2)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_jobs` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `id` binary(16) NOT NULL,
  `state` tinyint(4) NOT NULL,
  `queue` varbinary(200) NOT NULL,
  `job_type` varbinary(200) NOT NULL,
  `priority` int(11) NOT NULL,
  `due_at` bigint(20) NOT NULL,
  `lock_version` bigint(20) NOT NULL DEFAULT 0,
  `owner` binary(16) NOT NULL DEFAULT '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0',
  `locked_until` bigint(20) NOT NULL DEFAULT 0,
  `attempts` int(11) NOT NULL DEFAULT 0,
  `crashes` smallint(6) NOT NULL DEFAULT 0,
  `flags` smallint(6) NOT NULL DEFAULT 0,
  `retry` text DEFAULT NULL,
  `metadata` text DEFAULT NULL,
  `series` mediumtext DEFAULT NULL,
  `exclusive_key` varbinary(200) DEFAULT NULL,
  `links` mediumtext DEFAULT NULL,
  `payload` mediumtext NOT NULL,
  `cause` varchar(200) DEFAULT NULL,
  `errors` mediumtext DEFAULT NULL,
  `progress` text DEFAULT NULL,
  `tenant` varbinary(200) DEFAULT NULL,
  `touches` tinyint(4) NOT NULL DEFAULT 0,
  PRIMARY KEY (`seq`),
  UNIQUE KEY `id` (`id`),
  KEY `lane` (`state`,`queue`,`job_type`,`priority`,`due_at`,`seq`),
  KEY `turn` (`exclusive_key`,`state`,`priority` DESC,`seq`),
  KEY `tenant` (`state`,`queue`,`job_type`,`priority`,`tenant`,`due_at`,`seq`),
  KEY `due` (`state`,`due_at`)
) ENGINE=InnoDB AUTO_INCREMENT=21 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin ROW_FORMAT=DYNAMIC;
INSERT INTO `v2_jobs` VALUES
(1,0x0B67C961390E5BF7AA0B1762FAE38C78,6,0x7363686564756C65723A696E7465726E616C,0x73746570,1,0,2,0x00000000000000000000000000000000,0,0,0,0,NULL,NULL,'{\"schedule\":{\"expression\":\"PT0S\",\"zone\":\"Europe/Paris\"},\"missed\":\"last\",\"origin\":1798894228441269,\"next\":null,\"is_retrying\":false,\"dropped\":0,\"edition\":0,\"task\":{\"name\":\"spent\",\"declared_schedule\":{\"expression\":\"PT0S\",\"zone\":\"Europe/Paris\"},\"declared_enabled\":true,\"is_rescheduled\":false,\"enabled\":null,\"run_now\":null,\"last_run\":{\"at\":\"2027-01-02T12:50:28.462187Z\",\"error\":null}}}',NULL,NULL,'\"spent\"',NULL,NULL,NULL,NULL,0),
(2,0x9782235A363457128323A6F5D8D8D456,5,0x7363686564756C65723A696E7465726E616C,0x73746570,1,1798941600000000,0,0x00000000000000000000000000000000,0,0,0,0,NULL,NULL,'{\"schedule\":{\"expression\":\"0 0 3 * * ?\",\"zone\":\"Europe/Paris\"},\"missed\":\"last\",\"origin\":1798894228442985,\"next\":1798941600000000,\"is_retrying\":false,\"dropped\":0,\"edition\":0,\"task\":{\"name\":\"task\",\"declared_schedule\":{\"expression\":\"0 0 3 * * ?\",\"zone\":\"Europe/Paris\"},\"declared_enabled\":true,\"is_rescheduled\":false,\"enabled\":null,\"run_now\":null,\"last_run\":null}}',NULL,NULL,'\"task\"',NULL,NULL,NULL,NULL,0),
(3,0x01A2D67393DF759A82E5D2549623D3C3,8,0x64656661756C74,0x73746570,0,1798894228477183,2,0x00000000000000000000000000000000,0,0,0,0,NULL,NULL,NULL,NULL,'{\"business\":\"finished\"}','\"finished\"',NULL,NULL,NULL,NULL,0),
(4,0x01A2D67393DF759A82E5D25561380A3C,4,0x64656661756C74,0x73746570,0,1798894228472622,2,0x00000000000000000000000000000000,0,1,0,4,NULL,NULL,NULL,NULL,'{\"business\":\"dead\",\"follow_up\":{\"id\":\"00000000-0000-0000-0000-000000000000\",\"job_type\":\"step\",\"queue\":\"default\",\"priority\":0,\"due\":\"Now\",\"retry\":null,\"payload\":\"\\\"follow-up\\\"\",\"metadata\":null,\"series\":null,\"links\":{\"business\":\"follow-up\"}}}','\"dead\"','order # is gone','1 2027-01-02T12:50:28.466Z order 7 is gone',NULL,NULL,0),
(5,0x01A2D67393DF759A82E5D25631681A24,1,0x64656661756C74,0x73746570,0,4952494228481264,2,0x00000000000000000000000000000000,0,1,0,4,'PT876000H',NULL,NULL,NULL,'{\"business\":\"retrying\"}','\"retrying\"','timed out','1 2027-01-02T12:50:28.473Z timed out',NULL,NULL,0),
(6,0x01A2D67393DF759A82E5D2576A7A838D,0,0x64656661756C74,0x73746570,0,1798894228453076,2,0x01A2D67393BD76C5BD8423DA203FB315,1798894288478772,0,0,4,NULL,NULL,NULL,0x6F72646572,'{\"exclusive\":\"order\",\"business\":\"running\"}','\"running\"',NULL,NULL,NULL,NULL,0),
(7,0x01A2D67393DF759A82E5D2581605EB0B,2,0x64656661756C74,0x73746570,0,1798894228453076,0,0x00000000000000000000000000000000,0,0,0,6,NULL,NULL,NULL,0x6F72646572,'{\"exclusive\":\"order\",\"business\":\"waiting\"}','\"waiting\"',NULL,NULL,NULL,NULL,0),
(8,0x01A2D67393DF759A82E5D2599EC208F9,0,0x6D61696C,0x73746570,3,1798894228453076,0,0x00000000000000000000000000000000,0,0,0,4,NULL,'{\"trace\":\"é\"}',NULL,NULL,'{\"unique\":\"once\",\"business\":\"ready\"}','\"ready\"',NULL,NULL,NULL,NULL,0),
(9,0x01A2D67393DF759A82E5D25AFCFA37D1,1,0x64656661756C74,0x73746570,0,5364662400000000,0,0x00000000000000000000000000000000,0,0,0,6,NULL,NULL,NULL,NULL,'{\"business\":\"scheduled\"}','\"scheduled\"',NULL,NULL,NULL,NULL,0),
(10,0x01A2D67393DF759A82E5D25B6B7F60E4,3,0x64656661756C74,0x73746570,0,5364662400000000,1,0x00000000000000000000000000000000,0,0,0,4,NULL,NULL,NULL,NULL,'{\"business\":\"suspended\"}','\"suspended\"',NULL,NULL,NULL,NULL,0),
(11,0x01A2D67393DF759A82E5D25CD7913D1D,9,0x64656661756C74,0x73746570,0,1798894228479007,1,0x00000000000000000000000000000000,0,0,0,0,NULL,NULL,NULL,NULL,'{\"business\":\"cancelled\"}','\"cancelled\"',NULL,NULL,NULL,NULL,0),
(12,0x01A2D67393E7730283882509DF1AA35B,7,0x64656661756C74,0x73746570,0,1798894228457141,0,0x00000000000000000000000000000000,0,0,0,4,NULL,NULL,NULL,NULL,'{\"business\":\"join\",\"is_join\":true}','\"join\"',NULL,NULL,NULL,NULL,0),
(13,0x01A2D67393FD74BB8000B9AE1ABCD9A9,8,0x64656661756C74,0x73746570,0,1798894228487903,2,0x00000000000000000000000000000000,0,0,0,0,NULL,NULL,NULL,NULL,'{\"business\":\"follow-up\"}','\"follow-up\"',NULL,NULL,NULL,NULL,0),
(14,0x01A2D67393FF73A892E9F700762B76E1,5,0x7363686564756C65723A696E7465726E616C,0x73746570,0,5364662400000000,0,0x00000000000000000000000000000000,0,0,0,4,NULL,NULL,'{\"schedule\":{\"expression\":\"2140-01-01T00:00:00Z\",\"zone\":\"UTC\"},\"missed\":\"last\",\"origin\":1798894228480261,\"next\":5364662400000000,\"is_retrying\":false,\"dropped\":0,\"edition\":0,\"task\":null}',NULL,'{\"business\":\"timer\"}','\"timer\"',NULL,NULL,NULL,NULL,0),
(15,0x01A2F8EEEF2D71ADB57EBA3C242D4A25,11,0x64656661756C74,0x73756D,0,9000000000000000000,2,0x00000000000000000000000000000000,0,0,0,2884,NULL,NULL,NULL,NULL,'{\"business\":\"parked\"}','true',NULL,NULL,NULL,0x61636D65,0),
(16,0x01A2F8EEEF2E75DE9EDD1895313EB5C8,8,0x64656661756C74,0x73756D,0,1799472738136323,2,0x00000000000000000000000000000000,0,0,0,320,NULL,NULL,NULL,NULL,'{\"business\":\"summed\"}','false',NULL,NULL,NULL,NULL,0),
(17,0x01A2F8EEEF2F741A8D48485B5EF370C9,10,0x64656661756C74,0x73746570,0,1799472738096317,0,0x00000000000000000000000000000000,0,0,0,4,NULL,NULL,NULL,NULL,'{\"business\":\"tenant\"}','\"tenant\"',NULL,NULL,NULL,0x61636D65,0),
(18,0x01A2F8EEEF3076FCB4E194148E447342,12,0x64656661756C74,0x73746570,0,4953072738097290,0,0x00000000000000000000000000000000,0,0,0,4,NULL,NULL,NULL,0x6C61746572,'{\"exclusive\":\"later\",\"business\":\"key-timer\"}','\"key-timer\"',NULL,NULL,NULL,NULL,0),
(19,0x01A2F8EEEF3B753C8E05E28CB59E1E4F,0,0x64656661756C74,0x73746570,0,1799472738111333,0,0x00000000000000000000000000000000,0,0,0,4,NULL,NULL,NULL,NULL,'{\"business\":\"inbox\"}','\"inbox\"',NULL,NULL,NULL,NULL,0),
(20,0x01A2F8EEEF4B77E6BA5C487BD90DC573,10,0x64656661756C74,0x73746570,0,1799472738128229,0,0x00000000000000000000000000000000,0,0,0,128,NULL,NULL,NULL,NULL,'{\"workflow\":\"01a2f8ee-ef2d-71ad-b57e-ba3c242d4a25\"}','\"child\"',NULL,NULL,NULL,0x61636D65,0);
CREATE TABLE `v2_keys` (
  `kind` bigint(20) NOT NULL,
  `name` varbinary(200) NOT NULL,
  `slot` binary(16) NOT NULL,
  `job_id` binary(16) NOT NULL,
  `unindexed` tinyint(4) NOT NULL DEFAULT 0,
  PRIMARY KEY (`name`,`kind`,`slot`),
  KEY `job_id` (`job_id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_keys` VALUES
(2,0x30316132643637332D393365372D373330322D383338382D323530396466316161333562,0x01A2D67393DF759A82E5D2581605EB0B,0x01A2D67393DF759A82E5D2581605EB0B,0),
(2,0x30316132643637332D393365372D373330322D383338382D323530396466316161333562,0x01A2D67393DF759A82E5D25AFCFA37D1,0x01A2D67393DF759A82E5D25AFCFA37D1,0),
(1,0x63616E63656C6C6564,0x01A2D67393DF759A82E5D25CD7913D1D,0x01A2D67393DF759A82E5D25CD7913D1D,0),
(1,0x64656164,0x01A2D67393DF759A82E5D25561380A3C,0x01A2D67393DF759A82E5D25561380A3C,0),
(1,0x66696E6973686564,0x01A2D67393DF759A82E5D2549623D3C3,0x01A2D67393DF759A82E5D2549623D3C3,0),
(1,0x666F6C6C6F772D7570,0x01A2D67393FD74BB8000B9AE1ABCD9A9,0x01A2D67393FD74BB8000B9AE1ABCD9A9,0),
(1,0x696E626F78,0x01A2F8EEEF3B753C8E05E28CB59E1E4F,0x01A2F8EEEF3B753C8E05E28CB59E1E4F,0),
(1,0x6A6F696E,0x01A2D67393E7730283882509DF1AA35B,0x01A2D67393E7730283882509DF1AA35B,0),
(1,0x6B65792D74696D6572,0x01A2F8EEEF3076FCB4E194148E447342,0x01A2F8EEEF3076FCB4E194148E447342,0),
(0,0x6F6E6365,0x00000000000000000000000000000000,0x01A2D67393DF759A82E5D2599EC208F9,0),
(1,0x7061726B6564,0x01A2F8EEEF2D71ADB57EBA3C242D4A25,0x01A2F8EEEF2D71ADB57EBA3C242D4A25,0),
(1,0x7265616479,0x01A2D67393DF759A82E5D2599EC208F9,0x01A2D67393DF759A82E5D2599EC208F9,0),
(1,0x7265747279696E67,0x01A2D67393DF759A82E5D25631681A24,0x01A2D67393DF759A82E5D25631681A24,0),
(1,0x72756E6E696E67,0x01A2D67393DF759A82E5D2576A7A838D,0x01A2D67393DF759A82E5D2576A7A838D,0),
(1,0x7363686564756C6564,0x01A2D67393DF759A82E5D25AFCFA37D1,0x01A2D67393DF759A82E5D25AFCFA37D1,0),
(1,0x73756D6D6564,0x01A2F8EEEF2E75DE9EDD1895313EB5C8,0x01A2F8EEEF2E75DE9EDD1895313EB5C8,0),
(1,0x73757370656E646564,0x01A2D67393DF759A82E5D25B6B7F60E4,0x01A2D67393DF759A82E5D25B6B7F60E4,0),
(1,0x74656E616E74,0x01A2F8EEEF2F741A8D48485B5EF370C9,0x01A2F8EEEF2F741A8D48485B5EF370C9,0),
(1,0x74696D6572,0x01A2D67393FF73A892E9F700762B76E1,0x01A2D67393FF73A892E9F700762B76E1,0),
(1,0x77616974696E67,0x01A2D67393DF759A82E5D2581605EB0B,0x01A2D67393DF759A82E5D2581605EB0B,0);
CREATE TABLE `v2_locks` (
  `id` bigint(20) NOT NULL,
  `touched_at` bigint(20) NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_locks` VALUES
(2,0),
(4,0),
(5,0),
(6,0),
(10,0),
(11,0),
(15,0);
CREATE TABLE `v2_losses` (
  `job_id` binary(16) NOT NULL,
  `lost_at` bigint(20) NOT NULL,
  PRIMARY KEY (`job_id`),
  KEY `lost_at` (`lost_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_messages` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `job_id` binary(16) NOT NULL,
  `child` binary(16) NOT NULL,
  `sent_at` bigint(20) NOT NULL,
  `state` int(11) NOT NULL,
  `name` varbinary(200) NOT NULL,
  `body` mediumtext NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `job_id` (`job_id`,`name`,`seq`)
) ENGINE=InnoDB AUTO_INCREMENT=3 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_messages` VALUES
(1,0x01A2F8EEEF2D71ADB57EBA3C242D4A25,0x00000000000000000000000000000000,1799472738100856,8,0x6E756D626572,'1');
CREATE TABLE `v2_migrations` (
  `version` bigint(20) NOT NULL,
  `oldest_release` varchar(40) NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `v2_migrations` VALUES
(1,'0.1.0'),
(2,'0.2.0');
CREATE TABLE `v2_nudges` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `kind` bigint(20) NOT NULL,
  `names` text NOT NULL,
  `due_at` bigint(20) NOT NULL,
  `note` mediumtext DEFAULT NULL,
  PRIMARY KEY (`seq`),
  KEY `due_at` (`due_at`)
) ENGINE=InnoDB AUTO_INCREMENT=6 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_ports` (
  `queue` varbinary(200) NOT NULL,
  `name` varbinary(200) NOT NULL,
  `is_stopped` bigint(20) NOT NULL,
  `limits` mediumtext NOT NULL,
  `throttle_state` mediumtext NOT NULL,
  `touches` tinyint(4) NOT NULL DEFAULT 0,
  PRIMARY KEY (`queue`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_ports` VALUES
(0x6D61696C,0x6D61696C,1,'{\"max_sessions\":8,\"low_threshold\":null,\"rate_limit\":\"100/PT1S\",\"stop_after_failures\":null,\"trial_interval\":\"PT30S\"}','{\"is_blocked\":false,\"failures_in_a_row\":0,\"total\":0,\"errors\":0,\"times_blocked\":0,\"reset_at\":1798894228438217,\"next_by_rate\":0,\"next_trial\":0}',0);
CREATE TABLE `v2_replicas` (
  `id` binary(16) NOT NULL,
  `session_id` varbinary(200) NOT NULL,
  `job_type` varbinary(200) NOT NULL,
  `payload` mediumtext NOT NULL,
  `series` mediumtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `session_id` (`session_id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_results` (
  `job_id` binary(16) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  `state` int(11) NOT NULL,
  `body` mediumtext NOT NULL,
  PRIMARY KEY (`job_id`),
  KEY `expires_at` (`expires_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_results` VALUES
(0x01A2F8EEEF2E75DE9EDD1895313EB5C8,4953072738136323,8,'43');
CREATE TABLE `v2_sessions` (
  `id` varbinary(200) NOT NULL,
  `owner` binary(16) NOT NULL,
  `backup` binary(16) NOT NULL,
  `epoch` bigint(20) NOT NULL,
  `touches` tinyint(4) NOT NULL DEFAULT 0,
  PRIMARY KEY (`id`),
  KEY `owner` (`owner`),
  KEY `backup` (`backup`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_settings` (
  `name` varbinary(200) NOT NULL,
  `number` bigint(20) NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_settings` VALUES
(0x686973746F72792E6B656570,3153600000000000);
CREATE TABLE `v2_signal_keys` (
  `job_id` binary(16) NOT NULL,
  `name` varbinary(200) NOT NULL,
  `token` binary(16) NOT NULL,
  PRIMARY KEY (`job_id`,`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_signal_keys` VALUES
(0x01A2F8EEEF2D71ADB57EBA3C242D4A25,0x6669727374,0x01A2F8EEEF33703DB9FF68C921C6CE1C);
CREATE TABLE `v2_slots` (
  `queue` varbinary(200) NOT NULL,
  `job_id` binary(16) NOT NULL,
  `unindexed` tinyint(4) NOT NULL DEFAULT 0,
  PRIMARY KEY (`queue`,`job_id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `v2_steps` (
  `job_id` binary(16) NOT NULL,
  `ordinal` bigint(20) NOT NULL,
  `recorded_at` bigint(20) NOT NULL,
  `occurrence` int(11) NOT NULL,
  `kind` int(11) NOT NULL,
  `stage` int(11) NOT NULL,
  `name` varbinary(200) NOT NULL,
  `detail` mediumtext DEFAULT NULL,
  `body` mediumtext DEFAULT NULL,
  PRIMARY KEY (`job_id`,`ordinal`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_steps` VALUES
(0x01A2F8EEEF2D71ADB57EBA3C242D4A25,4294967297,1799472738121548,1,0,1,0x6669727374,NULL,'41'),
(0x01A2F8EEEF2D71ADB57EBA3C242D4A25,4294967298,1799472738127207,1,3,0,0x6368696C64,'{\"child\":\"01a2f8ee-ef4b-77e6-ba5c-487bd90dc573\"}',NULL),
(0x01A2F8EEEF2E75DE9EDD1895313EB5C8,4294967297,1799472738123560,1,0,1,0x6669727374,NULL,'41'),
(0x01A2F8EEEF2E75DE9EDD1895313EB5C8,4294967299,1799472738130838,1,2,1,0x6E756D626572,NULL,'2');
CREATE TABLE `v2_subscriptions` (
  `name` varbinary(200) NOT NULL,
  `topic` varbinary(200) NOT NULL,
  `queue` varbinary(200) NOT NULL,
  `job_type` varbinary(200) NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_subscriptions` VALUES
(0x6E657773,0x6F7264657273,0x64656661756C74,0x73746570);
CREATE TABLE `v2_tenants` (
  `name` varbinary(200) NOT NULL,
  `weight` bigint(20) NOT NULL,
  `is_stopped` bigint(20) NOT NULL,
  `limits` mediumtext NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `v2_tenants` VALUES
(0x61636D65,3,0,'{}');
CREATE TABLE `v2_trails` (
  `slot` bigint(20) NOT NULL,
  `lane` bigint(20) NOT NULL,
  `start_due_at` bigint(20) NOT NULL,
  `start_seq` bigint(20) NOT NULL,
  `end_due_at` bigint(20) NOT NULL,
  `end_seq` bigint(20) NOT NULL,
  PRIMARY KEY (`slot`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
CREATE TABLE `v2_workers` (
  `id` binary(16) NOT NULL,
  `name` text NOT NULL,
  `job_types` mediumtext NOT NULL,
  `seen_at` bigint(20) NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
