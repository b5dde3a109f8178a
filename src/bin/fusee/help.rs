//! The examples in `--help`, and `fusee completions`.

use clap::Command;
use clap_complete::Shell;

use crate::output::Output;

/// Example command lines. Each is shown in the help of the subcommand that it calls.
const EXAMPLES: &str = r#"
run --until-idle
run --listen 127.0.0.1:8080 --set fusee.handler.greet.command=cat
serve --read-only
serve --listen 0.0.0.0:8080 --host ops.example.com --set fusee.dashboard.passwordFile=/run/secrets/dashboard
enqueue greet '{"name": "world"}'
enqueue remind '{"order": 7}' --in PT1H --business-key 7
enqueue import --from rows.jsonl --queue bulk
enqueue report '{"month": 3}' --tenant acme
enqueue convert '{"file": "a.png"}' --wait --timeout PT1M
signal 0198c5a1-77aa-7bbb-8ccc-0123456789ab approval true
signal --by-key 'order 7' paid '{"cents": 950}' --once payment-4711
status --json
config --config staging.properties
migrate --print
jobs list --state dead --type send-receipt
jobs list --business-key 4711
jobs show 0198c5a1-77aa-7bbb-8ccc-0123456789ab
jobs wait 0198c5a1-77aa-7bbb-8ccc-0123456789ab --timeout 30s
jobs restart 0198c5a1-77aa-7bbb-8ccc-0123456789ab --from charge
jobs revive --type send-receipt
jobs delete --state dead --due-before 2040-01-01T00:00:00Z
ports stop mail
tenants limit acme --port mail --max-sessions 20 --rate-limit 100/s
tenants weight acme 3
publish orders '{"order": 7}'
subscriptions remove invoicing
tune --instances 3 --threads 40 --listeners 2
schedule next '0 30 9 ? * MON-FRI' --zone Europe/Paris
tasks schedule nightly '0 0 3 * * ?'
tasks disable nightly
timers list --type remind
load-test drain --tuned --instances 4
completions bash
"#;

pub fn with_examples(command: Command) -> Command {
    command.mut_subcommands(|subcommand| {
        let own = EXAMPLES.lines().filter(|example| example.split(' ').next() == Some(subcommand.get_name()));
        let examples: String = own.map(|example| format!("\n  fusee {example}")).collect();
        subcommand.after_help(format!("Examples:{examples}"))
    })
}

pub fn completions(mut command: Command, shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "fusee", &mut script);
    Output { json: false }.show(&(), || String::from_utf8_lossy(&script).into_owned())
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::EXAMPLES;
    use crate::Cli;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        for example in EXAMPLES.trim().lines() {
            Cli::try_parse_from(shlex::split(&format!("fusee {example}")).unwrap()).map(drop).expect(example);
        }
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            assert!(EXAMPLES.contains(&format!("\n{} ", command.get_name())), "{}", command.get_name());
        }
    }
}
