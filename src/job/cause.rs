//! Reduces an error to its cause: the line that names it, with `#` for the words that differ from job to job.

const MAX_CAUSE_BYTES: usize = 200;
/// A short number after one of these tells errors apart, and not jobs.
const BEFORE_A_CODE: [&str; 7] = ["http", "status", "status_code", "statuscode", "code", "error", "signal"];
/// These come before other numbers too, so what follows counts only if it can be the status of a failed request.
const BEFORE_A_STATUS: [&str; 6] = ["returned", "responded", "response", "answered", "got", "with"];

pub(super) fn of(message: &str) -> String {
    let line = naming_line(message).trim_start();
    let line = without_addresses(&line[..line.floor_char_boundary(4 * MAX_CAUSE_BYTES)]);
    let (mut cause, mut last_word, mut rest) = (String::new(), "", line.as_str());
    for piece in line.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        rest = &rest[word.len()..];
        let is_code = is_code(last_word, word, rest);
        let varies = word.contains(|c: char| c.is_ascii_digit()) && !is_code;
        cause.extend([if varies { "#" } else { word }, &piece[word.len()..]]);
        rest = &rest[piece.len() - word.len()..];
        // The digits of `HTTP/1.1` must not part the status from the word before it.
        if !(word.is_empty() || word.len() == 1 && last_word.eq_ignore_ascii_case("http")) {
            last_word = word;
        }
    }
    cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].replace(char::is_control, " ").trim_end().to_owned()
}

/// The first line, unless the message is a stack trace. Those begin with a line that is the same for every error.
fn naming_line(message: &str) -> &str {
    let lines: Vec<_> = message.trim_start().lines().filter(|line| !line.trim().is_empty()).collect();
    let is_flush = |line: &&&str| !line.starts_with(char::is_whitespace);
    // Python names the error after its last frame.
    let python = lines.iter().rposition(|line| line.starts_with("  File \""));
    let python = python.and_then(|frame| lines[frame..].iter().find(is_flush));
    // Node.js and the JVM name it before their first.
    let node = lines.iter().position(|line| !is_flush(&line) && line.trim_start().starts_with("at "));
    let node = node.and_then(|frame| lines[..frame].iter().filter(is_flush).rfind(|it| has_error_class(it)));
    // A Rust program gives the place of a panic first.
    let rust =
        lines.iter().skip_while(|line| !(line.contains(" panicked at ") && line.ends_with(':'))).nth(1);
    python.or(node).or(rust).or(lines.first()).copied().unwrap_or_default()
}

/// Whether a line has a word such as `TypeError` before its first colon.
fn has_error_class(line: &str) -> bool {
    let head = line.split(':').next().unwrap_or_default();
    head.split(' ').any(|word| word.ends_with("Error") || word.ends_with("Exception"))
}

fn without_addresses(line: &str) -> String {
    let ends_address = |c: char| is_separator(c) && !['@', '.', '+', '%'].contains(&c);
    let mask = |piece| {
        let word = str::trim_end_matches(piece, |c| ends_address(c) || c == '.');
        let is_address =
            word.split_once('@').is_some_and(|(user, host)| !user.is_empty() && host.contains('.'));
        [if is_address { "#" } else { word }, &piece[word.len()..]]
    };
    line.split_inclusive(ends_address).flat_map(mask).collect()
}

fn is_code(before: &str, word: &str, after: &str) -> bool {
    let follows = |words: &[&str]| words.iter().any(|it| it.eq_ignore_ascii_case(before));
    let has_reason_phrase = after.strip_prefix(' ').is_some_and(|next| next.starts_with(char::is_uppercase));
    let is_status = word.len() == 3 && word.parse().is_ok_and(|number: u16| (400..600).contains(&number));
    word.len() <= 5 && follows(&BEFORE_A_CODE)
        || is_status && (follows(&BEFORE_A_STATUS) || has_reason_phrase)
}

fn is_separator(c: char) -> bool {
    !c.is_alphanumeric() && !['-', '_'].contains(&c)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    #[test]
    fn a_cause_names_the_error_and_leaves_out_what_differs_from_job_to_job() {
        for (message, cause) in [
            ("order 4711: HTTP 503 from /v2/pay\nat line 9", "order #: HTTP 503 from /#/pay"),
            ("no job 0198c5a1-77aa-7bbb-8ccc-0123456789ab (exit status: 3)", "no job # (exit status: 3)"),
            ("HTTP/1.1 503 for order 404", "HTTP/1.1 503 for order #"),
            ("404 Client Error: Not Found", "404 Client Error: Not Found"),
            ("the shop returned 502", "the shop returned 502"),
            ("no mailbox <ada.l+x@mail.example.com>, or bo@example.org.", "no mailbox <#>, or #."),
            (
                "starting\nTraceback (most recent call last):\n  File \"a.py\", line 3, in <module>\n    f()\n\
                 KeyError: 'sku'\nnote",
                "KeyError: 'sku'",
            ),
            (
                "/app/a.js:3\nthrow new TypeError(x);\n^\n\nTypeError: no sku\nin cart\n    at f (/app/a.js:3:9)\n\n\
                 Node.js v26.0.0",
                "TypeError: no sku",
            ),
            ("java.io.IOException: disk full\n\tat a.B.c(B.java:1)", "java.io.IOException: disk full"),
            ("\nthread 'main' (7) panicked at src/a.rs:1:1:\nno sku\nnote: run with", "no sku"),
            ("cannot pay\n\nStack backtrace:\n   0: f\n      at src/a.rs:1", "cannot pay"),
            ("", ""),
        ] {
            assert_eq!(super::of(message), cause);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_cause_is_one_short_line(message in "(.|[@. \\n]|  File \"|    at |Error:|503){0,300}") {
            let cause = super::of(&message);
            prop_assert!(cause.len() <= super::MAX_CAUSE_BYTES && !cause.contains(char::is_control));
        }
    }
}
