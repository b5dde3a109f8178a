//! The dashboard: pages that are rendered on the server, from the public API alone.

mod access;
mod actions;
mod chart;
mod cluster;
mod dead;
mod filter;
mod jobs;
mod redaction;
mod tenants;
mod timers;
mod view;
mod visit;
mod workflow;

use std::sync::Arc;

use axum::Router;
use axum::extract::OriginalUri;
use axum::http::header::CONTENT_TYPE;
use axum::response::Redirect;
use axum::routing::{MethodRouter, get};
use parking_lot::Mutex;

pub use self::access::{Access, Permission};
use self::redaction::Redaction;
use self::visit::{act, show};
use crate::{Client, JobType};

/// Web pages on which operators view and change the jobs of one database. The dashboard needs no running engine.
///
/// ```
/// use fusee::{Access, Client, Dashboard};
///
/// fn routes(client: Client, password: &str) -> axum::Router {
///     let dashboard = Dashboard::new(client, Access::password(password)).host("ops.example.com");
///     axum::Router::new().nest_service("/admin/jobs", dashboard.into_router())
/// }
/// ```
#[must_use]
pub struct Dashboard {
    client: Client,
    access: Access,
    hosts: Vec<String>,
    is_read_only: bool,
    redaction: Redaction,
    grouping: Arc<Mutex<dead::Grouping>>,
    routes: Router<Arc<Self>>,
}

impl Dashboard {
    /// Creates a dashboard. `access` decides who may use it.
    pub fn new(client: Client, access: Access) -> Self {
        let (hosts, redaction, grouping, routes) = Default::default();
        Self { client, access, hosts, is_read_only: false, redaction, grouping, routes }
    }

    /// Accepts requests for this host name too, on any port. By default only `localhost` and IP addresses are accepted,
    /// so that another site cannot reach the dashboard by pointing its own name at it (DNS rebinding).
    pub fn host(mut self, name: &str) -> Self {
        self.hosts.push(name.to_owned());
        self
    }

    /// Forbids all changes, whatever the [`Access`] allows.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// Shows the result of `redact` in place of each payload.
    ///
    /// It also hides all that may quote a payload, and forbids searching it: errors and their causes, the values of
    /// metadata, progress, results, and the values of steps and signals. See [`Dashboard::redact_others`].
    pub fn redact(mut self, redact: impl Fn(&JobType, &str) -> String + Send + Sync + 'static) -> Self {
        self.redaction.of_payloads = Some(Box::new(redact));
        self
    }

    /// Shows the result of `redact` for each text that [`Dashboard::redact`] would hide. Such a text may be cut short,
    /// and need not be JSON. A result that has outlived its job comes with the type `unknown`. Searching errors is forbidden.
    pub fn redact_others(
        mut self,
        redact: impl Fn(&JobType, &str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.redaction.of_others = Some(Box::new(redact));
        self
    }

    /// Adds one of your own routes, such as `/metrics`, behind the dashboard's host and access checks.
    pub fn route(self, path: &str, handler: MethodRouter) -> Self {
        Self { routes: self.routes.route_service(path, handler), ..self }
    }

    /// Builds the router. The pages' links are relative, so it can be nested under any path.
    pub fn into_router(mut self) -> Router {
        let asset = |kind, text| get(async move || ([(CONTENT_TYPE, kind)], text));
        let routes = std::mem::take(&mut self.routes)
            .route("/", get(to_overview))
            .route("/overview", show(cluster::overview))
            .route("/jobs", show(jobs::list).merge(act(actions::on_many)))
            .route("/job", show(jobs::detail).merge(act(actions::on_one)))
            .route("/dead", show(dead::list).merge(act(actions::on_many)))
            .route("/tasks", show(timers::tasks).merge(act(timers::act_on_task)))
            .route("/timers", show(timers::timers).merge(act(timers::act_on_timer)))
            .route("/ports", show(cluster::ports).merge(act(cluster::act_on_port)))
            .route("/tenants", show(tenants::list).merge(act(tenants::act)))
            .route("/instances", show(cluster::instances))
            .route("/style.css", asset("text/css; charset=utf-8", include_str!("assets/style.css")))
            .route("/live.js", asset("text/javascript; charset=utf-8", include_str!("assets/live.js")))
            .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")));
        let dashboard = Arc::new(self);
        routes
            .layer(axum::middleware::from_fn_with_state(dashboard.clone(), access::guard))
            .with_state(dashboard)
    }
}

async fn to_overview(OriginalUri(uri): OriginalUri) -> Redirect {
    match uri.path().rsplit('/').next().unwrap_or_default() {
        "" => Redirect::temporary("overview"),
        folder => Redirect::temporary(&format!("./{folder}/overview")),
    }
}
