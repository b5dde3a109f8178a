//! Tests of reading settings, including the mistakes that people make in them.

use std::time::Duration;

use proptest::prelude::*;

use super::keys::{Fallback, KEYS};
use super::*;

const EXAMPLE: &str = include_str!("../../system.properties.example");
const CLEAN: &str =
    "asyncJobExecutor.corePoolSize=4\nasyncJobExecutor.maxPoolSize=8\nasyncJobExecutor.queueSize=64\n";

fn read_with(content: impl AsRef<[u8]>, environment: &[(&str, &str)]) -> Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my.properties");
    std::fs::write(&path, content).unwrap();
    let lookup =
        |name: &str| environment.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
    Settings::builder().file(path).build_with(&lookup)
}

fn read(content: impl AsRef<[u8]>) -> Result<Settings> {
    read_with(content, &[])
}

fn sizes(settings: &Settings) -> [usize; 3] {
    let executor = &settings.config.executor;
    [executor.core_threads, executor.max_threads, executor.queue_size]
}

fn value_of(settings: &Settings, key: &str) -> String {
    settings.in_force().iter().find(|setting| setting.key == key).unwrap().value.clone()
}

#[test]
fn the_defaults_are_activitis() {
    let settings = read("").unwrap();
    let values: Vec<_> =
        settings.in_force()[..11].iter().map(|it| format!("{}={}", it.key, it.value)).collect();
    let expected = [
        "jobExecutorStarter.startOnSystemStartup=true",
        "asyncJobExecutor.corePoolSize=10",
        "asyncJobExecutor.maxPoolSize=50",
        "asyncJobExecutor.keepAliveTime=3000",
        "asyncJobExecutor.queueSize=200",
        "asyncJobExecutor.maxTimerJobsPerAcquisition=2",
        "asyncJobExecutor.maxAsyncJobsDuePerAcquisition=2",
        "asyncJobExecutor.defaultAsyncJobAcquireWaitTimeInMillis=1000",
        "asyncJobExecutor.defaultTimerJobAcquireWaitTimeInMillis=1000",
        "asyncJobExecutor.timerLockTimeInMillis=60000",
        "asyncJobExecutor.asyncJobLockTimeInMillis=60000",
    ];
    assert_eq!(values, expected);
    assert_eq!(
        (settings.config.timeout, settings.config.executor.max_async_handlers),
        (Some(Duration::from_secs(3600)), 50)
    );
}

#[test]
fn the_example_file_and_the_settings_page_list_every_key() {
    let page = include_str!("../../docs/settings.md");
    for key in KEYS {
        let spellings = ["NAME", "TYPE"].map(|name| key.spelt_with(name));
        let line = |spelling: &String| match key.default {
            Fallback::Text(default) => format!("\n{spelling}={default}\n"),
            _ => format!("\n#{spelling}="),
        };
        assert!(
            spellings.iter().any(|spelling| EXAMPLE.contains(&line(spelling))),
            "{} in the example",
            key.pattern
        );
        let row = |spelling: &String| match key.default {
            Fallback::Text(default) => format!("| `{spelling}` | `{default}` |"),
            _ => format!("| `{spelling}` |"),
        };
        assert!(
            spellings.iter().any(|spelling| page.contains(&row(spelling))),
            "{} in the page",
            key.pattern
        );
    }
    assert_eq!(*read(EXAMPLE).unwrap().warnings, [""; 0]);
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let utf16 =
        |to_bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{CLEAN}").encode_utf16().flat_map(to_bytes).collect();
    let files: [Vec<u8>; _] = [
        CLEAN.into(),
        format!("\u{feff}{}", CLEAN.trim_end().replace('\n', "\r\n")).into(),
        CLEAN.replace('\n', "\r").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [b"# Gr\xf6\xdfe\ngreeting=gr\xfc\xdf dich\n", CLEAN.as_bytes()].concat(),
        CLEAN.to_uppercase().into(),
        format!("{}\\", CLEAN.trim_end()).into(),
        "! sizes\n  asyncJobExecutor.corePoolSize : 4  \n\n  \nasyncJobExecutor.maxPoolSize 8\nasyncJobExecutor.queueSize = \\\n   64\t\n".into(),
        format!("small=4\n{}", CLEAN.replace("=4", "=${small}").replace("=8", "=${UNSET:${ALSO_UNSET:8}}")).into(),
        format!(
            "# 线程 C:\\users\nlogs=C:\\users\nreports=${{app.home}}/out\ndataSource.url=jdbc:h2:~/app;MODE=LEGACY\n\
             #asyncJobExecutor.corePoolSize=10\nasyncJobExecutor.queueSize=oops\n{CLEAN}"
        )
        .into(),
    ];
    for file in files {
        let settings = read(&file).unwrap();
        assert_eq!(
            (sizes(&settings), &*settings.warnings),
            ([4, 8, 64], &[][..]),
            "{}",
            String::from_utf8_lossy(&file)
        );
    }
}

#[test]
fn a_mistake_is_refused_with_its_line_key_and_cause() {
    let mistakes: [(&[u8], &[&str]); _] = [
        (
            b"asyncJobExecutor.corePoolSize=60\nasyncJobExecutor.maxPoolSize=8",
            &["line 1: asyncJobExecutor.corePoolSize", "maxPoolSize", "line 2"],
        ),
        (
            b"a=${b}\nb=${a}\nasyncJobExecutor.queueSize=${a}",
            &["line 3: asyncJobExecutor.queueSize", "loop: a -> b -> a"],
        ),
        (b"asyncJobExecutor.queueSize=${SIZE}", &["line 1", "${SIZE} is no key"]),
        (
            b"fusee.dataSource.tablePrefix=my jobs;",
            &["line 1: fusee.dataSource.tablePrefix", "letters, digits"],
        ),
        (
            b"asyncJobExecutor.queueSize=64 # small",
            &["line 1: asyncJobExecutor.queueSize", "1 to 1000000", "comment"],
        ),
        (
            b"\nasyncJobExecutor.corePoolSze=4",
            &["line 2: asyncJobExecutor.corePoolSze", "mean asyncJobExecutor.corePoolSize"],
        ),
        (b"asyncJobExecuter.queueSize=4", &["mean asyncJobExecutor.queueSize"]),
        (b"fusee.queueSize=4", &["mean asyncJobExecutor.queueSize"]),
        (b"fusee.database.url=postgres://db/app", &["mean fusee.dataSource.url"]),
        (
            b"fusee.listenerPort.p.destination=q\nfusee.listenerPort.p.trialInterval=1s",
            &["stopAfterFailures"],
        ),
        (b"fusee.handler.mail.v2.comand=true", &["mean fusee.handler.mail.v2.command"]),
        (b"fusee.handler.mail.command=echo 'a", &["unclosed quote"]),
        (b"fusee.instanceName=caf\xe9", &["fusee.instanceName", "not UTF-8"]),
        (b"fusee.dataSource.url=sqlite://C:\\users", &["fusee.dataSource.url", "backslash"]),
        (b"fusee.dataSource.url=sqlite://:memory:", &["needs a file"]),
        (b"fusee.task.a.schedule=0 0 25 * * ?", &["fusee.task.a.schedule", "hour field"]),
        (b"fusee.task.a.schedule=PT1S\nfusee.task.a.zone=Mars", &["line 2", "IANA"]),
        (b"fusee.task.a.missed=all", &["fusee.task.a.schedule is not set"]),
        (b"fusee.timerService.scheduler=night", &["fusee.scheduler.night"]),
        (b"fusee.scheduler.night.dataSource=far", &["fusee.dataSources.far.url is not set"]),
        (b"fusee.timerService.pollInterval=2", &["3 to 1800"]),
        (b"fusee.timeout=30", &["not a duration", "`off`"]),
        (b"fusee.dataSource.createTables=yes", &["true or false"]),
        (b"fusee.dataSource.authAlias=db", &["fusee.authAlias.db.user is not set"]),
        (b"a\0s\0y\0n\0c\0", &["not UTF-8"]),
    ];
    for (file, parts) in mistakes {
        let message = read(file).unwrap_err().to_string();
        assert!(parts.iter().chain(&["my.properties"]).all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn a_setting_in_another_syntax_is_refused_with_the_cause() {
    let task = |line: &str| format!("fusee.task.a.schedule=PT1S\n{line}");
    let mistakes = [
        ("fusee.queues=default # main", "comment"),
        ("fusee.queues=default\t#main", "comment"),
        ("fusee.instanceName=a ; the first", "comment"),
        ("fusee.listenerPort.p.destination=mail;", "`;`"),
        ("fusee.subscription.s.topic=orders // all", "comment"),
        ("fusee.dataSource.url=sqlite://jobs.db # local", "comment"),
        ("fusee.instanceName = \"a\"", "quotes"),
        (&task("fusee.task.a.type='mail'"), "quotes"),
        ("fusee.task.\"a\".schedule=PT1S", "quotes"),
        ("fusee.queues=a, 'b', c", "commas"),
        ("fusee.queues=[a, b]", "commas"),
        ("fusee.queues=a;b", "commas"),
        ("fusee.instanceName==a", "single `=`"),
        ("fusee.instanceName=a fusee.queues=b", "each setting"),
        ("fusee.instanceName=web-$HOSTNAME", "${NAME}"),
        ("fusee.instanceName=$(POD)", "${NAME}"),
        ("fusee.instanceName=${env:POD}", "without `env:`"),
        ("fusee.instanceName=${POD:?set it}", "required"),
        ("fusee.instanceName=${POD:+a}", "not supported"),
        ("fusee.handler.a.command=ls ${FLAGS:-l}", "${FLAGS: -x}"),
        ("fusee:\n  dataSource:\n    url: postgres://db/app", "YAML"),
        ("app:\n  async-job-executor: # pool\n    queue-size: 3", "YAML"),
        ("fusee.timerService:\n  threads: 3", "YAML"),
        ("fusee { retry = R1/PT1S }", "nested"),
        ("[fusee.dataSource]\nurl = \"postgres://db/app\"", "TOML"),
        ("[asyncJobExecutor]\nqueueSize=3", "INI"),
        ("<?xml version=\"1.0\"?>\n<properties/>", "XML"),
        ("[{\"fusee.queues\": \"a\"}]", "JSON"),
        ("export fusee.queues=a", "remove the `export`"),
        ("export FUSEE_QUEUES=a", "remove the `export`"),
        ("async-job-executor.core-pool-size=4", "mean asyncJobExecutor.corePoolSize"),
        ("async_job_executor.core_pool_sise=4", "mean asyncJobExecutor.corePoolSize"),
        ("FUSEE_DATA_SOURCE_URL=postgres://db/app", "mean fusee.dataSource.url"),
        ("fusee.listener-port.my-port.max-sessions=4", "mean fusee.listenerPort.my-port.maxSessions"),
        ("spring.activiti.asyncJobExecutor.queueSize=4", "mean asyncJobExecutor.queueSize"),
        ("-Dfusee.queues=a", "mean fusee.queues"),
        ("fusee.cron.a.schedule=PT1S", "mean fusee.task.a.schedule"),
        (&task("fusee.task.a.timezone=Europe/Paris"), "fusee.task.NAME.zone"),
        ("fusee.ports.p.concurrency=3", "fusee.listenerPort.NAME.maxSessions"),
        ("fusee.handler.a.attempts=3", "fusee.handler.NAME.retry"),
        ("fusee.subscription.s.filter=x", "fusee.subscription.NAME.topic"),
        ("fusee.scheduler.s.poolSize=3", "fusee.scheduler.NAME.threads"),
        ("fusee.authAlias.a.login=me", "fusee.authAlias.NAME.user"),
        ("fusee.dataSource.username=me", "fusee.dataSource.authAlias"),
        ("fusee.dataSources.far.driver=pg", "fusee.dataSources.NAME.url"),
        ("fusee.dashboard.passwordFile=/dev/zero", "64 KiB"),
    ];
    for (text, cause) in mistakes {
        for result in [read(text), read_with("", &[("SYSTEM_PROPERTIES", text)])] {
            let message = result.expect_err(text).to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
    assert!(read("{\n  \"fusee.queues\": \"a\"\n}").unwrap_err().to_string().contains("JSON"));
    let path_as_text = read_with("", &[("SYSTEM_PROPERTIES", "/etc/app.properties")]);
    assert!(path_as_text.unwrap_err().to_string().contains("not a path"));
}

#[test]
fn a_file_named_for_another_format_needs_a_setting_that_reads_as_properties() {
    let file = tempfile::NamedTempFile::with_suffix(".yml").unwrap();
    let read_yaml = |text: &str| {
        std::fs::write(&file, text).unwrap();
        Settings::builder().file(file.path()).build_with(&|_| None)
    };
    assert!(read_yaml("database:\n  url: postgres://db/app").unwrap_err().to_string().contains("YML"));
    assert_eq!(sizes(&read_yaml(&CLEAN.replace('=', ": ")).unwrap()), [4, 8, 64]);
}

#[test]
fn values_that_only_resemble_another_syntax_are_kept() {
    let name = "fusee.instanceName";
    let retries = "fusee.timerService.nonPersistent.maxRetries";
    for (key, written, meant) in [
        (name, "worker #1", "worker #1"),
        (name, "Outer$Inner's", "Outer$Inner's"),
        (name, r"\uD83D\uDE00\u00e9\\uD83D", r"😀é\uD83D"),
        (name, "${UNSET:-a}${EMPTY:-b}${EMPTY:c}${SET:-d}${UNSET:=e}${SET:?}", "abxex"),
        (retries, "${UNSET:-1}", "-1"),
        (retries, "${UNSET:-3}", "3"),
        ("fusee.handler.a.command", "\"ls\" ${UNSET: -l} $HOME ; # x", "\"ls\"  -l $HOME ; # x"),
    ] {
        let settings = read_with(format!("{key}={written}"), &[("EMPTY", ""), ("SET", "x")]).unwrap();
        assert_eq!(value_of(&settings, key), meant);
    }
    assert_eq!(read("fusee.dashboard.password='a #b;'").unwrap().dashboard_password(), Some("'a #b;'"));
}

#[test]
fn the_hosts_keys_and_keys_that_fill_placeholders_are_no_mistakes() {
    let settings = read(
        "user.timeout=3\nspring.datasource.url=jdbc:h2:mem\nspring.activiti.async-executor.core-pool-size=2\n\
         logging.level.fusee=debug\nexport PATH=/bin\n[mail]\nserver:\n;fusee.queues=old\n// fusee\n\
         FUSEE_QUEUES=bureau-*, mail\nfusee.queues=${FUSEE_QUEUES}",
    )
    .unwrap();
    let serves = |queue: &str| settings.config.queues.matches(&queue.parse().unwrap());
    assert_eq!(["bureau-7", "mail", "mail-2"].map(serves), [true, true, false]);
    assert_eq!(*settings.warnings, [""; 0]);
}

#[test]
fn a_tasks_keys_find_it_in_any_letter_case_and_a_queue_has_one_port() {
    let settings = read("fusee.task.Night.schedule=PT1S\nfusee.task.NIGHT.enabled=false").unwrap();
    assert!(settings.config.tasks[&"Night".parse().unwrap()].is_disabled);
    let error = read("fusee.listenerPort.a.destination=q\nfusee.listenerPort.b.destination=q").unwrap_err();
    assert!(error.to_string().contains("the port a already governs"), "{error}");
}

#[test]
fn an_unknown_key_that_resembles_none_is_a_warning() {
    let settings = read("fusee.colour=blue\nmail.host=localhost").unwrap();
    assert!(matches!(&*settings.warnings, [warning] if warning.contains("line 1: fusee.colour")));
}

#[test]
fn a_key_of_the_internal_scheduler_beside_a_named_one_is_a_warning() {
    let text = "fusee.timerService.threads=8\nfusee.scheduler.night.pollInterval=9";
    assert!(read(text).unwrap().warnings.is_empty());
    let settings = read(format!("{text}\nfusee.timerService.scheduler=night")).unwrap();
    assert!(matches!(&*settings.warnings, [warning] if warning.contains("under fusee.scheduler.night")));
    assert!(read("fusee.timerService.nonPersistent.threads=3").unwrap().warnings[0].contains("separate"));
}

#[test]
fn the_environment_goes_over_the_file() {
    for text in ["asyncJobExecutor.queueSize=${SIZE}", r#" {"asyncJobExecutor.queueSize": 7, "theirs": [1]}"#]
    {
        assert_eq!(
            sizes(&read_with(CLEAN, &[("SYSTEM_PROPERTIES", text), ("SIZE", "7")]).unwrap()),
            [4, 8, 7]
        );
    }
    for (text, cause) in [(r#"{"fusee": {"retry": "R1/PT0S"}}"#, "flat"), ("{oops", "not a JSON object")] {
        assert!(read_with("", &[("SYSTEM_PROPERTIES", text)]).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_default_core_size_gives_way_to_a_small_maximum() {
    let settings = read("asyncJobExecutor.maxPoolSize=3").unwrap();
    assert_eq!((sizes(&settings), value_of(&settings, keys::CORE_POOL_SIZE)), ([3, 3, 200], "3".to_owned()));
}

#[test]
fn oversized_input_is_refused() {
    assert!(read("#".repeat((1 << 20) + 1)).unwrap_err().to_string().contains("1 MiB"));
    for seed in ["", "ha"] {
        let doubling: String =
            (0..30).map(|level| format!("k{}=${{k{level}}}${{k{level}}}\n", level + 1)).collect();
        assert!(
            read(format!("k0={seed}\n{doubling}fusee.instanceName=${{k30}}"))
                .unwrap_err()
                .to_string()
                .contains("too many")
        );
    }
}

#[test]
fn a_doubled_dollar_leaves_a_placeholder_for_the_program() {
    let settings = read("fusee.handler.Mail.command=sh -c 'echo $${FUSEE_JOB_ID} $$'").unwrap();
    let command = &settings.config.handlers[&"Mail".parse().unwrap()].command;
    assert_eq!(command.as_ref().unwrap()[2], "echo ${FUSEE_JOB_ID} $$");
}

#[test]
fn no_password_is_shown() {
    let files = [
        "fusee.dataSource.url=postgres://app:hunter2@db/app",
        "fusee.dataSource.url=postgres://app:a/b?c@hunter2@db/app?user=x@y",
        "fusee.dataSource.url=postgres://db/app?sslmode=require&password=hunter2",
        "fusee.dataSource.url=postgres://app:a/b?c=hunter2@db/app",
        "fusee.dataSource.url=oracle://app:hunter2@db/app",
        "fusee.dataSource.url=host=db password=hunter2",
        "fusee.authAlias.db.password=hunter2",
        "fusee.authAlias.db.password=${hunter2}",
        "fusee.authAlias.db.pasword=hunter2",
        "fusee.handler.dump.command=dump -p ${DB_PASSWORD} ${API_KEY} postgres://a:hunter2@b",
        "fusee.dataSource.maxConnections=${DB_PASSWORD}",
    ];
    for file in files {
        let shown = match read_with(file, &[("DB_PASSWORD", "hunter2"), ("API_KEY", "hunter2")]) {
            Ok(settings) => format!("{settings:?} {}", settings.config.data_source.url),
            Err(error) => format!("{error} {error:?}"),
        };
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn an_auth_alias_reads_its_password_file() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "p@ss word\n").unwrap();
    let file = format!(
        "fusee.dataSource.url=postgres://db/app\nfusee.dataSource.authAlias=main\nfusee.authAlias.main.user=me\n\
         fusee.authAlias.main.passwordFile={}",
        secret.path().display()
    );
    let DatabaseUrl::Server(url) = read(file).unwrap().config.data_source.url.clone() else {
        panic!("a server")
    };
    assert_eq!((url.user.as_deref(), url.password.unwrap().expose()), (Some("me"), "p@ss word"));
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn layout_and_foreign_lines_change_nothing(
        lines in prop::collection::vec(("[ \t]{0,2}", " ?[=: ] ?(\\\\\n *)?", "[ \t]{0,2}(\n|\r\n|\r)", "([#!x][^\r\n\0\\\\]{0,20}\n)?"), 3),
    ) {
        let laid_out = CLEAN.lines().zip(&lines).map(|(line, (indent, separator, end, foreign))| {
            format!("{foreign}{indent}{}{end}", line.replace('=', separator))
        });
        prop_assert_eq!(sizes(&read(laid_out.collect::<String>()).unwrap()), [4, 8, 64]);
    }

    #[test]
    fn text_that_java_escaped_is_read_back(password in "[a\\\\ué😀𝄞]{1,8}") {
        let escape = |unit: u16| match unit {
            0x5c => "\\\\".to_owned(),
            ..0x80 => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04X}"),
        };
        let escaped: String = password.encode_utf16().map(escape).collect();
        let settings = read(format!("fusee.dashboard.password={escaped}")).unwrap();
        prop_assert_eq!(settings.dashboard_password(), Some(&*password));
    }

    #[test]
    fn no_key_or_value_panics(key in prop::sample::select(KEYS.iter().map(|key| key.pattern).collect::<Vec<_>>()), cut in 0..60_usize, tail in "\\PC{0,3}", value in "[${}:/@?=\\\\ué😀 a-c0-9]{0,24}") {
        let _ = read(format!("{key}={value}"));
        let _ = read(format!("{}{tail}={value}", &key[..cut.min(key.len())]));
    }
}
