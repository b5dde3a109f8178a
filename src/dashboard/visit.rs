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
use chrono::{DateTime, Utc};

use super::{Dashboard, Permission};
use crate::{Client, Error, JobType, Result};

/// The parameter that tells the next page how many things an action changed.
const CHANGED: &str = "changed";
/// A payload is cut to this length for display, because browsers are slow to lay out more.
const SHOWN_BYTES: usize = 64 << 10;

type Fields = Vec<(String, String)>;
type Page = fn(&Visit) -> Result<Response>;

pub(super) struct Visit {
    dashboard: Arc<Dashboard>,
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

    pub fn unknown_action(&self) -> Error {
        Error::Invalid(format!("{:?} is no action of this page", self.text("action")))
    }

    /// This page's address.
    pub fn here(&self) -> String {
        self.with(CHANGED, "")
    }

    /// This page's address with one query parameter replaced. Parameters with an empty value are left out.
    pub fn with(&self, name: &str, value: impl ToString) -> String {
        let (others, value) =
            (self.query.iter().filter(|(key, _)| key != name && key != CHANGED), value.to_string());
        let query = others.map(|(key, value)| (key.as_str(), value)).chain([(name, &value)]);
        let query: Vec<_> = query.filter(|(_, value)| !value.is_empty()).collect();
        format!("{}?{}", self.page, serde_urlencoded::to_string(query).expect("strings"))
    }

    /// Redirects back to the page after an action, so that reloading does not repeat the action.
    pub fn done(&self, changed: u64) -> Result<Response> {
        Ok(Redirect::to(&self.with(CHANGED, changed)).into_response())
    }

    pub fn changed(&self) -> Option<u64> {
        self.optional(CHANGED).ok().flatten()
    }

    pub fn payload(&self, job_type: &JobType, payload: &str) -> String {
        let redacted = self.dashboard.redact.as_ref().map(|redact| redact(job_type, payload));
        let text = redacted.as_deref().unwrap_or(payload);
        match text.len() > SHOWN_BYTES {
            true => {
                format!("{}… ({} bytes in all)", &text[..text.floor_char_boundary(SHOWN_BYTES)], text.len())
            }
            false => text.to_owned(),
        }
    }
}
