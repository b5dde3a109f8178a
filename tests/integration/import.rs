//! `fusee enqueue --from`.

use std::io::Write;

use crate::cli::{exits_with, json_of};
use crate::support::process::{Process, fusee};
use crate::support::*;

crate::tests! {
    all: [a_long_input_takes_bounded_memory, a_failure_in_a_late_batch_stores_nothing],
    sqlite: [enqueue_from_a_file_is_all_or_nothing, a_file_in_another_format_is_named, the_ids_come_in_order],
}

const FROM_FILE: [&str; 4] = ["enqueue", "job", "--from", "jobs"];

fn write_jobs(db: &Db, content: impl AsRef<[u8]>) {
    db.client();
    std::fs::write(db.folder().join("jobs"), content).unwrap();
}

fn enqueue_from_a_file_is_all_or_nothing(db: &Db) {
    let from = |code, content: &[u8]| {
        write_jobs(db, content);
        exits_with(code, fusee(db, &[]).args(FROM_FILE))
    };
    assert_mentions(from(2, b"{}\n\n{oops}\n").1, &["jobs, line 3", "not JSON"]);
    assert_mentions(from(2, b"{}\n\"caf\xe9\"\n").1, &["line 2", "UTF-8"]);
    assert_mentions(
        exits_with(2, fusee(db, &[]).args(["enqueue", "job", "--from", "/dev/zero"])).1,
        &["8 MiB"],
    );
    assert_eq!(db.counts().total(), 0);
    let text = "\u{feff}\"é\"\r\n  \r\n2";
    for content in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        let payloads: Vec<_> =
            from(0, &content).0.lines().map(|id| db.job(id.parse().unwrap()).payload).collect();
        assert_eq!(payloads, ["\"é\"", "2"]);
    }
}

fn a_file_in_another_format_is_named(db: &Db) {
    for (content, parts) in [
        ("[\n  {\"a\": 1},\n  {\"a\": 2}\n]\n", ["JSON array", "jq -c '.[]'"]),
        ("[{\"a\": 1},\n {\"a\": 2}]", ["JSON array", "jq -c '.[]'"]),
        ("\n{\n  \"a\": 1\n}\n", ["JSON object", "jq -c ."]),
        ("order,total\n1,2\n", ["CSV", "JSON object"]),
        ("\"order\";\"total\"\r\n1;2\r\n", ["CSV", "JSON object"]),
    ] {
        write_jobs(db, content);
        assert_mentions(exits_with(2, fusee(db, &[]).args(FROM_FILE)).1, &parts);
    }
    assert_eq!(db.counts().total(), 0);
}

fn the_ids_come_in_order(db: &Db) {
    for jobs in [0, 1, 10_001] {
        write_jobs(db, (0..jobs).map(|n| format!("{n}\n")).collect::<String>());
        let ids: Vec<fusee::JobId> =
            serde_json::from_value(json_of(fusee(db, &[]).args(FROM_FILE))["ids"].take()).unwrap();
        assert_eq!(ids.len(), jobs);
        for (n, &id) in ids.iter().enumerate().step_by(2500) {
            assert_eq!(db.job(id).payload, n.to_string());
        }
    }
}

fn a_long_input_takes_bounded_memory(db: &Db) {
    const JOBS: usize = 5000;
    db.client();
    let mut process = Process::spawn(db, "enqueue", fusee(db, &[]).args(["enqueue", "job", "--from", "-"]));
    let (mut input, line) = (process.take_input(), format!("\"{}\"\n", "x".repeat(30_000)));
    (0..JOBS).for_each(|_| input.write_all(line.as_bytes()).unwrap());
    // The command holds no lock while it waits for its input.
    db.enqueue(script::Blank);
    drop(input);
    // The ids are more than a pipe holds, so the process is still there after its commit.
    process.read_line();
    assert!(process.status("VmHWM") < 100 << 10, "{} KiB for 150 MB", process.status("VmHWM"));
    assert_eq!(db.counts().total(), JOBS as u64 + 1);
}

fn a_failure_in_a_late_batch_stores_nothing(db: &Db) {
    write_jobs(db, "1\n".repeat(10_500) + "13\n");
    db.sql(if db.flavor.sqlite() {
        "CREATE TRIGGER unlucky BEFORE INSERT ON {}jobs WHEN new.payload = '13' BEGIN SELECT RAISE(ABORT, 'unlucky'); END"
    } else {
        "ALTER TABLE {}jobs ADD CONSTRAINT {}unlucky CHECK (payload <> '13')"
    });
    let (ids, error) = exits_with(1, fusee(db, &[]).args(FROM_FILE));
    assert_mentions(error, &["unlucky"]);
    assert_eq!((&*ids, db.counts().total()), ("", 0));
}
