//! Fills in `${NAME}`, `${NAME:default}` and the shell's `${NAME:-default}`. `$${` stands for a plain `${`.

use std::collections::{HashMap, HashSet};

use super::source::{Entry, MAX_BYTES};
use super::spelling::has_our_prefix;

pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

const MAX_NESTING: usize = 32;
/// Limits the look-ups for one value. If each key refers to the next one twice, the work doubles at each level. A limit
/// on length would not stop that, because the values may be empty.
const MAX_LOOKUPS: usize = 10_000;
const SECRET_WORDS: [&str; 7] = ["pass", "pwd", "secret", "token", "credential", "key", "auth"];

pub(super) struct Placeholders<'a> {
    values: HashMap<String, &'a str>,
    /// The keys that are used as a placeholder in another key's value.
    referenced: HashSet<String>,
    environment: Environment<'a>,
}

/// How to read `${NAME:-x}`, whose default is `x` to a shell and `-x` to Spring.
#[derive(Clone, Copy, Default)]
pub(super) enum DashDefault {
    /// The default is `x`, as in a shell. This is for keys whose values never start with a dash.
    #[default]
    Shell,
    /// The default is `x`, except that `${NAME:-1}` gives -1. This is for keys that accept -1.
    ShellUnlessMinusOne,
    /// The placeholder is rejected, because `-x` could be a command's option or a negative number.
    Ambiguous,
}

/// What to do when a placeholder's name has no value.
enum Fallback<'a> {
    Fail,
    /// `${NAME:default}`.
    Default(&'a str),
    /// `${NAME:-default}` or `${NAME:=default}`. As in a shell, an empty value counts as none.
    ShellDefault(&'a str),
    /// `${NAME:?message}`. As in a shell, an empty value counts as none.
    ShellFail,
}

impl<'a> Fallback<'a> {
    /// Reads what follows the colon.
    fn parse(name: &str, text: &'a str, dash: DashDefault) -> Result<Self, String> {
        Ok(match text.split_at_checked(1) {
            _ if ["env", "sys"].contains(&name) => {
                return Err(format!("a placeholder is written ${{NAME}}, without `{name}:`"));
            }
            Some(("-", "1")) if matches!(dash, DashDefault::ShellUnlessMinusOne) => Self::Default(text),
            Some(("-" | "=", default)) => Self::ShellDefault(default),
            Some(("?", _)) => Self::ShellFail,
            // A plus before a digit belongs to a number or to a time zone's offset.
            Some(("+", rest)) if !rest.starts_with(|c: char| c.is_ascii_digit()) => {
                return Err(format!("the shell's ${{{name}:+...}} is not supported"));
            }
            _ => Self::Default(text),
        })
    }
}

#[derive(Default)]
pub(super) struct Expansion {
    pub value: String,
    /// The value for display, with `***` for each placeholder whose name suggests a secret.
    pub shown: String,
    dash: DashDefault,
    lookups: usize,
    /// The placeholders being expanded, outermost first, for detecting a cycle.
    chain: Vec<String>,
}

impl<'a> Placeholders<'a> {
    pub fn new(entries: &'a [Entry], environment: Environment<'a>) -> Self {
        let mut referenced = HashSet::new();
        for entry in entries {
            let own_key = folded(&entry.key);
            let names = entry.value.split("${").skip(1).filter_map(|rest| rest.split([':', '}']).next());
            referenced.extend(names.map(|name| folded(name.trim())).filter(|name| *name != own_key));
        }
        let values = entries.iter().map(|entry| (folded(&entry.key), &*entry.value)).collect();
        Self { values, referenced, environment }
    }

    /// Whether another key's value has this key as a placeholder.
    pub fn refers_to(&self, key: &str) -> bool {
        self.referenced.contains(&folded(key))
    }

    pub fn expand(&self, text: &str, dash: DashDefault) -> Result<Expansion, String> {
        let mut expansion = Expansion { dash, ..Expansion::default() };
        self.append(text, &mut expansion, 0)?;
        Ok(expansion)
    }

    fn append(&self, mut text: &str, out: &mut Expansion, nesting: usize) -> Result<(), String> {
        while let Some((before, rest)) = text.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                out.push(before)?;
                out.push("${")?;
                text = rest;
                continue;
            }
            let end = closing_brace(rest).ok_or("a ${ has no closing brace; write a plain ${ as $${")?;
            out.push(before)?;
            self.fill(&rest[..end], out, nesting + 1)?;
            text = &rest[end + 1..];
        }
        out.push(text)
    }

    fn fill(&self, placeholder: &str, out: &mut Expansion, nesting: usize) -> Result<(), String> {
        let (name, fallback) = match placeholder.split_once(':') {
            Some((name, rest)) => (name.trim(), Fallback::parse(name.trim(), rest, out.dash)?),
            None => (placeholder.trim(), Fallback::Fail),
        };
        let takes_empty = matches!(fallback, Fallback::Fail | Fallback::Default(_));
        let counts = |value: &str| takes_empty || !value.is_empty();
        out.lookups += 1;
        if out.lookups > MAX_LOOKUPS || nesting > MAX_NESTING {
            return Err("its placeholders are too many or nested too deeply".to_owned());
        }
        let shown_before = out.shown.len();
        let in_progress = out.chain.iter().any(|outer| outer == name);
        // In `PORT=${PORT:80}` the placeholder means the environment variable, so a key does not fill in itself.
        if let Some(value) =
            self.values.get(&folded(name)).filter(|value| !in_progress && counts(value.trim()))
        {
            out.chain.push(name.to_owned());
            self.append(value.trim(), out, nesting)?;
            out.chain.pop();
        } else if let Some(value) = (self.environment)(name).filter(|value| counts(value)) {
            out.push(&value)?;
        } else if let (Fallback::ShellDefault(_), DashDefault::Ambiguous) = (&fallback, out.dash) {
            return Err(format!(
                "${{{name}:-x}} could default to x or to -x; write ${{{name}:x}} or ${{{name}: -x}}, \
                 or leave it to a shell with $${{{name}:-x}}"
            ));
        } else if let Fallback::Default(default) | Fallback::ShellDefault(default) = fallback {
            self.append(default, out, nesting)?;
        } else if let Fallback::ShellFail = fallback {
            return Err(format!("${{{name}}} is required, but it is unset or empty"));
        } else if in_progress {
            return Err(format!("its placeholders form a loop: {} -> {name}", out.chain.join(" -> ")));
        } else {
            return Err(format!(
                "${{{name}}} is no key and no environment variable; give a default as ${{{name}:default}}, \
                 or write a plain ${{ as $${{"
            ));
        }
        if suggests_secret(name) {
            out.shown.replace_range(shown_before.., "***");
        }
        Ok(())
    }
}

impl Expansion {
    fn push(&mut self, text: &str) -> Result<(), String> {
        if self.value.len() + text.len() > MAX_BYTES {
            return Err("its value grows past 1 MiB".to_owned());
        }
        self.value.push_str(text);
        self.shown.push_str(text);
        Ok(())
    }
}

pub(super) fn suggests_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

fn folded(key: &str) -> String {
    if has_our_prefix(key) { key.to_lowercase() } else { key.to_owned() }
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 1;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}
