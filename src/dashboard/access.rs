//! Who may see the dashboard, and from where.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use headers::authorization::Basic;
use headers::{Authorization, HeaderMapExt};
use subtle::ConstantTimeEq;

use super::Dashboard;

/// Security headers for every response. They keep stored text from running as a script even if its escaping fails, and
/// keep other sites from framing the pages.
const SECURITY_HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// What one request may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    /// The request is rejected.
    Denied,
    /// The request may view pages, but change nothing.
    ReadOnly,
    /// The request may view pages and perform actions.
    Full,
}

/// How a [`Dashboard`] decides who may use it.
pub struct Access {
    check: Box<dyn Fn(&Parts) -> Permission + Send + Sync>,
    asks_for_password: bool,
}

impl Access {
    /// Requires HTTP basic authentication with this password and any user name. An empty password lets nobody in.
    /// Browsers send the password as plain text, so serve the dashboard over TLS.
    pub fn password(password: impl Into<String>) -> Self {
        let password = password.into();
        let check = move |request: &Parts| match request.headers.typed_get::<Authorization<Basic>>() {
            Some(given)
                if !password.is_empty() && given.password().as_bytes().ct_eq(password.as_bytes()).into() =>
            {
                Permission::Full
            }
            _ => Permission::Denied,
        };
        Self { asks_for_password: true, ..Self::check(check) }
    }

    /// Calls `check` to decide on each request. Your own middleware can put the signed-in user in the request's
    /// extensions for it.
    pub fn check(check: impl Fn(&Parts) -> Permission + Send + Sync + 'static) -> Self {
        Self { check: Box::new(check), asks_for_password: false }
    }

    /// Gives full access to everyone who can reach the dashboard. Use this only on a loopback address, or behind your
    /// own access check.
    pub fn unchecked() -> Self {
        Self::check(|_| Permission::Full)
    }
}

pub(super) async fn guard(State(dashboard): State<Arc<Dashboard>>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let mut response = match admit(&dashboard, &parts) {
        Ok(permission) => {
            parts.extensions.insert(permission);
            next.run(Request::from_parts(parts, body)).await
        }
        Err(refusal @ (StatusCode::UNAUTHORIZED, _)) => {
            ([(header::WWW_AUTHENTICATE, r#"Basic realm="fusee", charset="UTF-8""#)], refusal).into_response()
        }
        Err(refusal) => refusal.into_response(),
    };
    response
        .headers_mut()
        .extend(SECURITY_HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn admit(dashboard: &Dashboard, request: &Parts) -> Result<Permission, (StatusCode, &'static str)> {
    let refuse = |cause| Err((StatusCode::FORBIDDEN, cause));
    let host = text(&request.headers, "host")
        .and_then(|host| host.parse().ok())
        .or(request.uri.authority().cloned());
    let Some(host) = host.filter(|host| is_allowed_host(dashboard, host)) else {
        return refuse(
            "This host name is not the dashboard's. Name it with --host, or with Dashboard::host.\n",
        );
    };
    if is_cross_site(request, &host) {
        return refuse("Requests from other sites are refused.\n");
    }
    let most = if dashboard.is_read_only { Permission::ReadOnly } else { Permission::Full };
    match (dashboard.access.check)(request).min(most) {
        Permission::Denied if dashboard.access.asks_for_password => {
            Err((StatusCode::UNAUTHORIZED, "The password is needed.\n"))
        }
        Permission::Denied => refuse("You may not use this dashboard.\n"),
        Permission::ReadOnly if !request.method.is_safe() => refuse("This dashboard is read-only.\n"),
        permission => Ok(permission),
    }
}

fn is_allowed_host(dashboard: &Dashboard, host: &Authority) -> bool {
    let mut names = dashboard.hosts.iter().map(String::as_str).chain(["localhost"]);
    host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || names.any(|name| name.eq_ignore_ascii_case(host.host()))
}

/// Whether another site caused the request, which could then be forged. Following a link, as from an alert, is allowed.
/// A request with neither `Sec-Fetch-Site` nor `Origin` does not come from a browser, and is allowed too.
fn is_cross_site(request: &Parts, host: &Authority) -> bool {
    let header = |name| text(&request.headers, name);
    match (header("sec-fetch-site"), header("origin")) {
        (Some("same-origin" | "none"), _) | (None, None) => false,
        (Some(_), _) => !(request.method.is_safe() && header("sec-fetch-mode") == Some("navigate")),
        (None, Some(origin)) => origin.split_once("://").is_none_or(|(_, origin)| host != origin),
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
