//! Chromium, driven over WebDriver.

use std::process::Command;

use serde_json::{Value, json};
use test_servers::{Fleet, PATIENCE, free_ports, wait_for};

use crate::agent;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const RIGHT: &str = "\u{e014}";

pub struct Browser {
    session: String,
    _driver: Fleet,
}

fn post(url: &str, body: Value) -> Value {
    let mut response = agent().post(url).send_json(body).unwrap();
    let mut answer: Value = response.body_mut().read_json().unwrap();
    assert!(response.status().is_success(), "{url}: {answer}");
    answer["value"].take()
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let (mut driver, port) = (Fleet::default(), free_ports(1));
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("TMPDIR", driver.dir());
        driver.add(format!("127.0.0.1:{port}"), command).start();
        let root = format!("http://127.0.0.1:{port}");
        wait_for("chromedriver", || agent().get(format!("{root}/status")).call().ok());
        let arguments = [
            "--headless",
            // The sandbox does not start as root, and only our own page is loaded.
            "--no-sandbox",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1400,1100",
        ];
        let wanted = json!({
            "acceptInsecureCerts": true,
            "goog:chromeOptions": { "args": arguments },
            "goog:loggingPrefs": { "browser": "WARNING" },
        });
        let body = json!({ "capabilities": { "alwaysMatch": wanted } });
        let id = post(&format!("{root}/session"), body)["sessionId"].take();
        let session = format!("{root}/session/{}", id.as_str().unwrap());
        let browser = Self { session, _driver: driver };
        browser.go(url);
        browser
    }

    fn command(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), body)
    }

    pub fn go(&self, url: &str) {
        self.command("url", json!({ "url": url }));
    }

    /// The value of a JavaScript expression.
    pub fn evaluate(&self, expression: &str) -> Value {
        self.command(
            "execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    /// The text that the first match of `selector` shows, with runs of white space as one space.
    pub fn text(&self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({selector:?})?.innerText"));
        text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn wait_to_see(&self, selector: &str, words: &str) {
        let began = std::time::Instant::now();
        wait_for(words, || {
            let text = self.text(selector);
            let is_there = text.contains(words);
            assert!(
                is_there || began.elapsed() < PATIENCE / 2,
                "no {words:?} in {selector}: {text:?}"
            );
            is_there.then_some(())
        });
    }

    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|action| json!({ "type": action, "value": key }))
        });
        let keyboard =
            json!({ "type": "key", "id": "keys", "actions": strokes.collect::<Value>() });
        self.command("actions", json!({ "actions": [keyboard] }));
    }

    /// Presses Tab until a match of `selector` has the focus.
    pub fn tab_to(&self, selector: &str) {
        wait_for(selector, || {
            self.press(TAB);
            self.has_focus(selector).then_some(())
        });
    }

    pub fn has_focus(&self, selector: &str) -> bool {
        self.evaluate(&format!("document.activeElement.matches({selector:?})")) == true
    }

    /// The console's errors and warnings, which include breaches of the content security policy.
    pub fn complaints(&self) -> Value {
        self.command("se/log", json!({ "type": "browser" }))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Killing the driver would leave the browser running.
        _ = agent().delete(&self.session).call();
    }
}
