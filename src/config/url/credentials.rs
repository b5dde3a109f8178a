//! Separates the user and password from the rest of a URL, also when the password was pasted in unescaped.

use percent_encoding::percent_decode_str;

use super::{parameters, refuse};
use crate::error::Result;

/// A password or a key. It implements neither `Display` nor `Debug`, so no message can hold it by accident.
#[derive(Clone)]
pub(crate) struct Secret(String);

impl Secret {
    pub fn new(text: String) -> Self {
        Self(text)
    }

    /// Returns the secret text. Use it only to build a driver's connection string.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// The text after `://`, split into three parts that are still percent-encoded.
pub(super) struct Parts<'a> {
    pub user: &'a str,
    pub password: Option<&'a str>,
    /// The hosts, the database and the parameters.
    pub location: &'a str,
}

/// Splits the text after `://`. The credentials end at the last `@` before the parameters, so that a password may
/// contain `@`, `/`, `?` and `:`.
pub(super) fn split(rest: &str) -> Result<Parts<'_>> {
    let Some(at) = rest[..start_of_parameters(rest)].rfind('@') else {
        return Ok(Parts { user: "", password: None, location: rest });
    };
    let (credentials, location) = (&rest[..at], &rest[at + 1..]);
    let (user, password) =
        credentials.split_once(':').map_or((credentials, None), |(user, password)| (user, Some(password)));
    if user.contains(['/', '?']) || could_end_in_a_parameter(credentials) {
        return refuse(
            "the URL can be read in two ways, or has an unknown parameter; \
             in a password or a value, write @ as %40, / as %2F and ? as %3F",
        );
    }
    Ok(Parts { user, password, location })
}

/// Finds the `?` that starts the parameters. A password may contain `?` too, so only one that is followed by a known
/// name and `=` counts.
fn start_of_parameters(rest: &str) -> usize {
    let Some(first) = rest.find('?') else { return rest.len() };
    let starts_a_parameter = |&at: &usize| {
        let name = rest[at + 1..].split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).next();
        name.is_some_and(|name| rest[at + 1 + name.len()..].starts_with('=') && parameters::is_known(name))
    };
    let mut marks = rest[first..].match_indices(['?', '&']).map(|(at, _)| first + at);
    marks.find(starts_a_parameter).unwrap_or(rest.len())
}

/// Whether the supposed credentials also read as `host:port/database?name=value`, with the `@` in that value.
fn could_end_in_a_parameter(credentials: &str) -> bool {
    let Some((before, query)) = credentials.split_once('?') else { return false };
    let host =
        before.split('/').next().unwrap_or_default().rsplit(['@', ']', ',']).next().unwrap_or_default();
    query.contains('=') && host.split_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok())
}

/// Decodes percent-encoding. Text that is not validly encoded, such as `100%de`, is taken to be an unescaped password
/// and is returned unchanged.
pub(super) fn decode(text: &str) -> String {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|decoded| !decoded.contains('\0'));
    decoded.map_or_else(|| text.to_owned(), String::from)
}
