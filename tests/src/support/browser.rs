//! Headless Chromium, driven by WebDriver.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_qemu::{Lab, Process, system_command, wait_for};
use serde_json::{Value, json};

use super::get;

const DRIVER: &str = "http://127.0.0.1:9515";
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --window-size=1000,1050";

pub struct Browser {
    session: String,
    _driver: Process,
}

fn agent() -> ureq::Agent {
    let deadline = Some(std::time::Duration::from_secs(120));
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(deadline).build().into()
}

fn value(mut response: ureq::http::Response<ureq::Body>) -> Result<Value> {
    let value = serde_json::from_str::<Value>(&response.body_mut().read_to_string()?)?["value"].take();
    ensure!(response.status().is_success(), "the browser says: {}", value["message"]);
    Ok(value)
}

impl Browser {
    pub fn start(lab: &Lab) -> Result<Self> {
        let mut command = system_command("chromedriver", "chromium-driver")?;
        command.arg("--port=9515");
        let driver = lab.spawn("chromedriver", command)?;
        wait_for("chromedriver", 60, || driver.check().map(|()| get(&format!("{DRIVER}/status")).ok()))?;
        let mut flags: Vec<String> = FLAGS.split(' ').map(String::from).collect();
        flags.push(format!("--user-data-dir={}", lab.path("chromium").display()));
        // Its sandbox does not start for root.
        flags.extend(nix::unistd::geteuid().is_root().then(|| "--no-sandbox".into()));
        let options =
            json!({ "binary": system_command("chromium", "chromium")?.get_program().to_str(), "args": flags });
        let wanted = json!({ "capabilities": { "alwaysMatch": { "acceptInsecureCerts": true, "goog:chromeOptions": options } } });
        let session = value(agent().post(format!("{DRIVER}/session")).send(wanted.to_string())?)?;
        Ok(Self {
            session: format!("{DRIVER}/session/{}", session["sessionId"].as_str().context("no session")?),
            _driver: driver,
        })
    }

    fn post(&self, path: &str, body: &Value) -> Result<Value> {
        value(agent().post(format!("{}/{path}", self.session)).send(body.to_string())?)
    }

    fn element(&self, selector: &str) -> Result<String> {
        let found = self.post("element", &json!({ "using": "css selector", "value": selector }))?;
        Ok(format!(
            "element/{}",
            found.as_object().and_then(|only| only.values().next()?.as_str()).context("no element")?
        ))
    }

    pub fn open(&self, url: &str) -> Result<()> {
        self.post("url", &json!({ "url": url })).map(drop)
    }

    /// The text of a page.
    pub fn read(&self, url: &str) -> Result<String> {
        self.open(url)?;
        Ok(self.script("return document.body.innerText")?.as_str().context("the page has no text")?.into())
    }

    pub fn resize(&self, width: u32, height: u32) -> Result<()> {
        let params = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.post("goog/cdp/execute", &json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params }))
            .map(drop)
    }

    pub fn script(&self, script: &str) -> Result<Value> {
        self.post("execute/sync", &json!({ "script": script, "args": [] }))
    }

    /// Types into a form's fields, clicks its button, and returns the text of the page that follows.
    pub fn submit(&self, form: &str, fields: &[(&str, &str)]) -> Result<String> {
        for (name, text) in fields {
            let field = self.element(&format!("{form} [name={name}]"))?;
            self.post(&format!("{field}/clear"), &json!({}))?;
            self.post(&format!("{field}/value"), &json!({ "text": text }))?;
        }
        self.script("window.isOld = true")?;
        self.post(&format!("{}/click", self.element(&format!("{form} button"))?), &json!({}))?;
        let read = "return !window.isOld && document.readyState == 'complete' && document.body.innerText";
        wait_for("the next page", 60, || Ok(self.script(read).ok().and_then(|text| text.as_str().map(String::from))))
    }

    pub fn photograph(&self, path: &Path) -> Result<()> {
        let picture = value(agent().get(format!("{}/screenshot", self.session)).call()?)?;
        Ok(std::fs::write(path, data_encoding::BASE64.decode(picture.as_str().unwrap_or_default().as_bytes())?)?)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = agent().delete(&self.session).call();
    }
}
