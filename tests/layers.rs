//! Checks that each layer of the source imports only from the layers before it.

use std::path::{Path, PathBuf};

/// Each folder, the path by which its code names it, and its layers from the bottom up. The dashboard and
/// the command use only the public API, and so are above them all.
const LAYERS: [(&str, &str, &str); 4] = [
    (
        "src",
        "crate::",
        "error time schedule job trace blocking config model store executor timers engine workflow api",
    ),
    ("src/store", "crate::store::", "sql conn pool handle rows rules ops admin backend adapters"),
    ("src/executor", "crate::executor::", "signal policy state worker services supervisor external"),
    ("src/bin/fusee/load_test", "crate::load_test::", "jobs options audit process workloads"),
];

/// Errors name the job and the state that they are about.
const EXCEPTION: &str = "src/error.rs";

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(Some(path.with_extension("rs")).filter(|file| file.exists())),
    }
}

/// A file's code, without its comments and its tests.
fn code(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    before_tests.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

#[test]
fn no_layer_imports_from_a_later_one() {
    let mut faults = Vec::new();
    for (folder, prefix, layers) in LAYERS {
        let layers: Vec<_> = layers.split(' ').collect();
        for (level, layer) in layers.iter().enumerate() {
            let files = sources(&Path::new(folder).join(layer));
            assert!(!files.is_empty(), "{folder} has no layer {layer}");
            let is_checked =
                |file: &&PathBuf| *file != Path::new(EXCEPTION) && !file.to_string_lossy().contains("test");
            for file in files.iter().filter(|file| is_checked(file) || folder.contains("load_test")) {
                let code = code(file);
                let later = layers[level + 1..].iter().map(|later| format!("{prefix}{later}::"));
                // These two forms would hide from this test which layer an import comes from.
                for path in later.chain(["super::super".to_owned(), format!("{prefix}{{")]) {
                    faults.extend(code.contains(&path).then(|| format!("{} uses {path}", file.display())));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_model_does_no_input_or_output() {
    for file in sources(Path::new("src/model")) {
        let code = code(&file);
        let found = ["diesel", "tokio", "std::fs", "std::thread", "DbTime::now"].map(|it| code.contains(it));
        assert!(!found.contains(&true), "{}", file.display());
    }
}

#[test]
fn each_operation_of_the_client_has_an_async_form() {
    let forms =
        ["asynchronous", "client"].map(|name| code(Path::new(&format!("src/engine/{name}.rs")))).concat();
    let mut checked = 0;
    for file in sources(Path::new("src/engine")) {
        for block in code(&file).split("\nimpl ").skip(1) {
            let owner = block.split(['<', ' ']).next().unwrap();
            let handle = format!("Async{owner}");
            let is_client = ["Client", "Tables"].contains(&owner);
            // What is declared for the handle, whether by the macro or by hand.
            let declared: String = [format!("    {handle} of "), format!("impl {handle}<")]
                .iter()
                .filter_map(|start| {
                    forms.split_once(start)?.1.split("\n}").next()?.split("\n    Async").next()
                })
                .collect();
            let signatures =
                block.split("\n    pub fn ").skip(1).map(|method| method.split(" {\n").next().unwrap());
            // A method that cannot fail does not reach the database, and nor does one that only gives SQL.
            let gives_sql = |it: &str| it.starts_with("creation_sql") || it.starts_with("upgrade_sql");
            for signature in signatures.filter(|it| it.contains("-> Result<") && !gives_sql(it)) {
                let name = signature.split(['(', '<']).next().unwrap();
                let has_form = match is_client {
                    true => forms.contains(&format!("fn {name}_async")),
                    false if declared.is_empty() => continue,
                    false => ['(', '<'].iter().any(|next| declared.contains(&format!("fn {name}{next}"))),
                };
                assert!(has_form, "{owner}::{name} has no async form");
                checked += 1;
            }
        }
    }
    assert!(checked > 60, "only {checked} operations were found");
}
