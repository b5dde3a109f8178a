//! The examples for async drivers, traces and the HTTP API.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use sqlx::SqlitePool;
use tracing_subscriber::layer::SubscriberExt;

use super::*;

#[rustfmt::skip]
#[tokio::test]
async fn an_async_handler_completes_its_job_in_its_own_transaction() -> Checked {
    let (folder, settings) = in_new_folder();
    let pool = SqlitePool::connect_lazy(&format!("sqlite://{}/guides.db", folder.path().display()))?;
    let own_pool = pool.clone();

    async fn ship(pool: SqlitePool, job: Ship, context: Context) -> JobResult {
        let mut transaction = pool.begin().await?;
        sqlx::query("INSERT INTO shipments VALUES (?)").bind(job.order).execute(&mut *transaction).await?;
        context.client().within_async(&mut transaction).enqueue(SendReceipt { order: job.order }).await?;
        context.complete_in(&mut transaction, ()).await?;
        Ok(transaction.commit().await?)
    }

    let handler = Handler::asynchronous(move |job, context| ship(pool.clone(), job, context));

    let engine = Engine::builder(&settings).handler(handler).open_async().await?;
    sqlx::raw_sql("CREATE TABLE shipments (n INTEGER)").execute(&own_pool).await?;
    let client = engine.client();
    let id = client.enqueue_async(Remind { order: 7 }).await?;

    client.enqueue_async(Ship { order: 7 }).await?;
    client.jobs_async().cancel(id).await?;
    client.tenants_async().set_weight("acme", 3).await?;

    engine.wait_until_idle_async().await?;
    let shipped: i32 = sqlx::query_scalar("SELECT n FROM shipments").fetch_one(&own_pool).await?;
    assert_eq!((shipped, client.status_async().await?.jobs.total()), (7, 1));
    engine.shutdown_async().await;
    Ok(())
}

#[rustfmt::skip]
#[test]
fn a_job_continues_its_enqueuers_trace() -> Checked {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let mut test = with_handlers([succeeding::<Report>()]);
    let client = test.client();

    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("shop"));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    tracing::info_span!("request").in_scope(|| client.enqueue(Report {}))?;

    test.run_due();
    let spans = exporter.get_finished_spans()?;
    let request = spans.iter().find(|span| span.name == "request").unwrap().span_context.span_id();
    assert!(spans.iter().any(|span| span.name == "Report" && span.parent_span_id == request));
    Ok(())
}

#[rustfmt::skip]
#[test]
fn a_workflow_uses_a_workers_result() -> Checked {
    #[derive(Deserialize)]
    struct Resized { size: serde_json::Value }
    async fn album(_: Report, flow: Workflow) -> JobResult<serde_json::Value> {
        let image = r#"{"size": {"width": 1600, "height": 900}, "longest": 400}"#;
        let resized: Resized = flow.run("thumbnail", NewJob::from_json("resize", image)).await?;
        Ok(resized.size)
    }
    #[derive(Serialize, Deserialize)]
    struct Image { longest: u32 }
    impl Job for Image { const TYPE: &str = "resize"; }
    let worker = Handler::blocking_with_result(|image: Image, _| Ok(serde_json::json!({ "size": image.longest })));
    let mut test = with_handlers([Handler::workflow(album), worker]);
    let id = test.client().enqueue(NewJob::new(Report {}).keep_result())?;
    test.run_due();
    assert_eq!(test.client().wait_for::<u32>(id, Duration::ZERO)?, 400);

    let folder = tempfile::tempdir()?;
    let url = format!("sqlite://{}/api.db", folder.path().display());
    let settings = Settings::builder().file("/dev/null").set("fusee.dataSource.url", url).set("fusee.api.password", "x");
    let engine = Engine::builder(&settings.build()?).open()?;
    let routes = Router::new().nest("/fusee", Api::new(&engine)?.into_router());
    assert!(routes.has_routes());
    Ok(())
}
