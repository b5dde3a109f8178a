//! Hides passwords in free text, such as a command line or a driver's message.

use super::DatabaseUrl;
use crate::config::placeholder::suggests_secret;

/// Replaces the password of each URL in `text` with `***`, and likewise the value after `password=` or a similar name.
///
/// If the end of a password is unclear, this hides too much rather than too little.
pub(crate) fn without_passwords(text: &str) -> String {
    if let Ok(DatabaseUrl::Server(url)) = text.parse() {
        return url.to_string();
    }
    let Some((before, url)) = text.split_once("://") else { return without_secret_values(text) };
    // In a URL, a secret value may hold any character, so everything after its name is hidden.
    let secret_from = secret_value_start(url).unwrap_or(url.len());
    let password = url.find(':').zip(url.rfind('@')).filter(|&(colon, at)| colon < at && colon < secret_from);
    let tail = if secret_from < url.len() { "***" } else { "" };
    let url = match password {
        Some((colon, at)) => format!("{}:***{}", &url[..colon], &url[at.min(secret_from)..secret_from]),
        None => url[..secret_from].to_owned(),
    };
    format!("{}://{url}{tail}", without_secret_values(before))
}

/// Masks secret values in text that is not a URL. A value ends at its closing quote, or else at the next space.
fn without_secret_values(mut text: &str) -> String {
    let mut shown = String::new();
    while let Some(start) = secret_value_start(text) {
        shown.extend([&text[..start], "***"]);
        let value = &text[start..];
        let length = match value.chars().next() {
            Some(quote @ ('\'' | '"')) => value[1..].find(quote).map(|end| end + 2),
            _ => value.find(char::is_whitespace),
        };
        text = &value[length.unwrap_or(value.len())..];
    }
    shown + text
}

/// The index after the first `=` whose name suggests a secret.
fn secret_value_start(text: &str) -> Option<usize> {
    let name_before = |at: usize| text[..at].rsplit(['?', '&', ';', ' ', '=']).next().unwrap_or_default();
    text.match_indices('=').find(|&(at, _)| suggests_secret(name_before(at))).map(|(at, _)| at + 1)
}
