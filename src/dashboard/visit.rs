//! The request that a page is given. Pages are blocking functions, so they run on tokio's blocking threads.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Form, Query, State};
use axum::http::{StatusCode, Uri};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get, post};
use chrono::{DateTime, NaiveDateTime, Utc};

use super::redaction::Redaction;
use super::{Dashboard, Permission};
use crate::{Client, Error, Result};

/// The parameter that tells the next page how many things an action changed.
const CHANGED: &str = "changed";
/// The field that the page with a question adds to the form.
pub(super) const CONFIRMED: &str = "confirmed";
/// How many rows a list shows at once.
pub(super) const PAGE: u32 = 50;

type Fields = Vec<(String, String)>;
/// Labels with their values.
pub(super) type Facts = Vec<(&'static str, String)>;
type Page = fn(&Visit) -> Result<Response>;

pub(super) struct Visit {
    pub dashboard: Arc<Dashboard>,
    pub page: String,
    query: Fields,
    pub form: Fields,
    pub may_act: bool,
    /// The time of the request, by the database's clock.
    pub now: DateTime<Utc>,
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage<'a> {
    visit: &'a Visit,
    error: Error,
}

/// Asks "{verb} {subject}?". A yes posts the same form again, with the added fields.
pub(super) struct Question<'a> {
    pub verb: &'a str,
    pub subject: String,
    pub facts: Facts,
    pub added: Facts,
    /// Where a no leads.
    pub back: String,
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct Confirmation<'a> {
    visit: &'a Visit,
    question: Question<'a>,
}

pub(super) fn show(page: Page) -> MethodRouter<Arc<Dashboard>> {
    get(async move |State(dashboard), Extension(permission), uri, Query(query)| {
        Visit::new(dashboard, permission, &uri, query, Vec::new()).serve(page).await
    })
}

/// Routes a POST to `page`. Each form posts to the page that shows it, so that page's query parameters still apply.
pub(super) fn act(page: Page) -> MethodRouter<Arc<Dashboard>> {
    post(async move |State(dashboard), Extension(permission), uri, Query(query), Form(form)| {
        Visit::new(dashboard, permission, &uri, query, form).serve(page).await
    })
}

pub(super) fn render(template: impl Template) -> Result<Response> {
    Ok(Html(template.render().expect("the templates call nothing that fails")).into_response())
}

/// Cuts a list that was read with one row to spare, and says whether there is more.
pub(super) fn cut_to<T>(rows: &mut Vec<T>, most: u32) -> bool {
    let has_more = rows.len() > most as usize;
    rows.truncate(most as usize);
    has_more
}

/// A page's address. Parameters with an empty value are left out.
pub(super) fn address<'a>(page: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let query: Vec<_> = query.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    format!("{page}?{}", serde_urlencoded::to_string(query).expect("strings"))
}

/// Redirects to a page after an action, so that reloading does not repeat the action.
pub(super) fn done_at(address: &str, changed: u64) -> Result<Response> {
    let separator = if address.ends_with('?') { "" } else { "&" };
    Ok(Redirect::to(&format!("{address}{separator}{CHANGED}={changed}")).into_response())
}

impl Visit {
    fn new(
        dashboard: Arc<Dashboard>,
        permission: Permission,
        uri: &Uri,
        query: Fields,
        form: Fields,
    ) -> Self {
        let page = uri.path().trim_start_matches('/').to_owned();
        Self { dashboard, page, query, form, may_act: permission == Permission::Full, now: Utc::now() }
    }

    async fn serve(mut self, page: Page) -> Response {
        let respond = move || {
            let result = self.client().now().and_then(|now| {
                self.now = now;
                page(&self)
            });
            result.unwrap_or_else(|error| {
                let status = match error {
                    Error::Invalid(_) => StatusCode::BAD_REQUEST,
                    Error::NotFound(_) => StatusCode::NOT_FOUND,
                    Error::Conflict(_) | Error::WrongState { .. } => StatusCode::CONFLICT,
                    _ => StatusCode::SERVICE_UNAVAILABLE,
                };
                (status, render(ErrorPage { visit: &self, error }).ok().unwrap_or_default()).into_response()
            })
        };
        let response = tokio::task::spawn_blocking(respond).await;
        response.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    }

    pub fn client(&self) -> &Client {
        &self.dashboard.client
    }

    pub fn redaction(&self) -> &Redaction {
        &self.dashboard.redaction
    }

    /// The raw value of a form field, or else of the query parameter with that name. It is empty if both are missing.
    pub fn text(&self, name: &str) -> &str {
        self.form.iter().chain(&self.query).find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    /// Whether the posted form has this field. The query is not checked, so that a crafted link cannot supply a field
    /// such as a confirmation.
    pub fn has_field(&self, name: &str) -> bool {
        self.form.iter().any(|(key, _)| key == name)
    }

    pub fn optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let text = Some(self.text(name).trim()).filter(|text| !text.is_empty());
        text.map(str::parse).transpose().map_err(|error| Error::Invalid(format!("{name}: {error}")))
    }

    pub fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| Error::Invalid(format!("{name} is missing")))
    }

    /// A field with a time in UTC, on the 24-hour clock. The seconds may be left out, and so may the time of day.
    pub fn time(&self, name: &str) -> Result<Option<DateTime<Utc>>> {
        let read = |text: String| {
            let plain = text.trim_end_matches("UTC").trim_end_matches([' ', 'Z']).replacen(' ', "T", 1);
            let time = ["", ":00", "T00:00:00"].iter().find_map(|rest| format!("{plain}{rest}").parse().ok());
            time.map(|time: NaiveDateTime| time.and_utc()).ok_or_else(|| {
                Error::Invalid(format!("{text:?} is not a time in UTC such as 2040-01-31 21:00"))
            })
        };
        self.optional(name)?.map(read).transpose()
    }

    pub fn unknown_action(&self) -> Error {
        Error::Invalid(format!("{:?} is no action of this page", self.text("action")))
    }

    /// This page's address.
    pub fn here(&self) -> String {
        self.with(CHANGED, "")
    }

    /// This page's address with one query parameter replaced.
    pub fn with(&self, name: &str, value: impl ToString) -> String {
        let (others, value) =
            (self.query.iter().filter(|(key, _)| key != name && key != CHANGED), value.to_string());
        address(
            &self.page,
            others.map(|(key, value)| (key.as_str(), value.as_str())).chain([(name, &*value)]),
        )
    }

    pub fn done(&self, changed: u64) -> Result<Response> {
        done_at(&self.here(), changed)
    }

    pub fn changed(&self) -> Option<u64> {
        self.optional(CHANGED).ok().flatten()
    }

    /// The page that asks before an action, or `None` once the operator has said yes.
    pub fn unconfirmed(&self, verb: &str, subject: String, facts: Facts) -> Option<Result<Response>> {
        let ask = || self.ask(Question { verb, subject, facts, added: Vec::new(), back: self.here() });
        (!self.has_field(CONFIRMED)).then(ask)
    }

    pub fn ask(&self, question: Question<'_>) -> Result<Response> {
        render(Confirmation { visit: self, question })
    }
}
