//! A `fusee` process that serves the dashboard, a plain HTTP client for it, and a headless Chromium.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use ureq::http::Request;

use super::process::{Process, fusee};
use super::server::{find, free_port};
use super::{Db, Setting, wait_for, wait_until};

/// WebDriver's codes for keys.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Site {
    pub url: String,
    pub process: Process,
}

pub struct Reply {
    pub status: u16,
    pub location: String,
    pub text: String,
}

impl Site {
    pub fn start(db: &Db, arguments: &[&str], settings: &[Setting<'_>]) -> Self {
        db.client();
        Self::start_at(&format!("127.0.0.1:{}", free_port()), db, arguments, settings)
    }

    /// Kills the process, and starts another at its address.
    pub fn restart(self, db: &Db, arguments: &[&str], settings: &[Setting<'_>]) -> Self {
        drop(self.process);
        std::fs::remove_file(db.folder().join("site.log")).unwrap();
        Self::start_at(self.url.trim_start_matches("http://"), db, arguments, settings)
    }

    fn start_at(address: &str, db: &Db, arguments: &[&str], settings: &[Setting<'_>]) -> Self {
        let process =
            Process::spawn(db, "site", fusee(db, settings).args(arguments).args(["--listen", address]));
        wait_until("the dashboard", || process.log().contains(address));
        Self { url: format!("http://{address}"), process }
    }

    #[track_caller]
    pub fn page(&self, path: &str) -> String {
        let reply = self.send("GET", path, &[], "");
        assert_eq!(reply.status, 200, "{path}: {}", reply.text);
        reply.text
    }

    pub fn post(&self, path: &str, form: &str) -> Reply {
        self.send("POST", path, &[], form)
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], form: &str) -> Reply {
        let headers = [headers, &[("content-type", "application/x-www-form-urlencoded")]].concat();
        send(method, &format!("{}/{path}", self.url), &headers, form)
    }
}

pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    let agent = ureq::config::Config::builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .build()
        .new_agent();
    let request =
        headers.iter().fold(Request::builder().method(method).uri(url), |request, &(name, value)| {
            request.header(name, value)
        });
    let mut reply = agent.run(request.body(body).unwrap()).unwrap();
    let location = reply.headers().get("location").map_or("", |value| value.to_str().unwrap()).to_owned();
    Reply { status: reply.status().as_u16(), location, text: reply.body_mut().read_to_string().unwrap() }
}

pub struct Browser {
    session: String,
    driver: Process,
}

impl Browser {
    pub fn start(db: &Db) -> Self {
        let port = free_port();
        let mut command = Command::new(find("chromedriver"));
        command
            .arg(format!("--port={port}"))
            .env("HOME", db.folder())
            .env("TMPDIR", db.folder())
            .process_group(0);
        let mut browser = Self {
            session: format!("http://127.0.0.1:{port}/session"),
            driver: Process::spawn(db, "driver", &mut command),
        };
        wait_until("the driver", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let flags = "--headless --disable-gpu --disable-quic --disable-component-update --disable-dev-shm-usage --no-proxy-server";
        // Chromium's sandbox works neither for root nor without user namespaces, which many containers withhold.
        let has_namespaces = Command::new("unshare")
            .args(["--user", "--map-root-user", "true"])
            .output()
            .is_ok_and(|it| it.status.success());
        let flags: Vec<_> = flags
            .split(' ')
            .chain((geteuid().is_root() || !has_namespaces).then_some("--no-sandbox"))
            .collect();
        let options = json!({ "binary": find("chromium"), "args": flags });
        let session = browser
            .call("", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } }))
            .unwrap();
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url })).unwrap();
    }

    pub fn narrow_to(&self, width: u32) {
        let metrics = json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        self.call(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": metrics }),
        )
        .unwrap();
    }

    /// Null while a page is loading.
    pub fn value(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        wait_until(text, || {
            self.value("document.body.innerText").as_str().is_some_and(|page| page.contains(text))
        });
    }

    /// Tries again if the element is not there yet, or a live update replaces it.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        wait_for(selector, || {
            let element =
                self.call("/element", json!({ "using": "css selector", "value": selector })).ok()?;
            self.call(
                &format!("/element/{}/click", element.as_object()?.values().next()?.as_str()?),
                json!({}),
            )
            .ok()
        });
    }

    pub fn fill(&self, selector: &str, text: &str) {
        self.click(selector);
        self.value("document.activeElement.select()");
        self.press(text);
    }

    pub fn back(&self) {
        self.call("/back", json!({})).unwrap();
    }

    /// Moves the pointer to an element, and presses its button this many times.
    pub fn point_at(&self, selector: &str, clicks: usize) {
        let element = self.call("/element", json!({ "using": "css selector", "value": selector })).unwrap();
        let click = ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        let moves = [json!({ "type": "pointerMove", "origin": element, "x": 0, "y": 0 })];
        let moves: Vec<_> = moves.iter().chain(click.iter().cycle().take(2 * clicks)).collect();
        self.call("/actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": moves }] }))
            .unwrap();
    }

    pub fn press(&self, keys: &str) {
        let strokes: Vec<_> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })))
            .collect();
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": strokes }] }),
        )
        .unwrap();
    }

    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        wait_until(selector, || {
            self.press(TAB);
            self.value(&format!("document.activeElement.matches({selector:?})")) == true
        });
    }

    fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let reply = send("POST", &format!("{}{path}", self.session), &[], &body.to_string());
        match reply.status {
            200 => Ok(serde_json::from_str::<Value>(&reply.text).unwrap()["value"].take()),
            _ => Err(reply.text),
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(self.driver.id(), Signal::KILL);
    }
}
