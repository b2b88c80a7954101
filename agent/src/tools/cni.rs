//! The CNI plugin that follows the bridge. It notes the pod, and holds it back until the agent has loaded its rules.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_sys::files;
use billet_sys::paths::{ATTACHMENTS, POLICY_SOCKET};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::attachment::{ADMITTED, Attachment};

const DEADLINE: Duration = Duration::from_secs(90);
/// CNI's code for "try again later".
const LATER: u32 = 11;

/// What the bridge plugin has made.
#[derive(Deserialize)]
struct Made {
    interfaces: Vec<Interface>,
    ips: Vec<Address>,
}

#[derive(Deserialize)]
struct Interface {
    name: String,
    sandbox: Option<String>,
}

#[derive(Deserialize)]
struct Address {
    address: IpNet,
}

pub fn run() -> Result<()> {
    let answer = serve().inspect_err(|error| {
        println!("{}", json!({ "cniVersion": "1.0.0", "code": LATER, "msg": format!("{error:#}") }));
    })?;
    answer.inspect(|answer| println!("{answer}"));
    Ok(())
}

fn serve() -> Result<Option<Value>> {
    let variable = |name: &str| std::env::var(format!("CNI_{name}")).unwrap_or_default();
    let path = format!("{ATTACHMENTS}/{}-{}.json", variable("CONTAINERID"), variable("IFNAME"));
    match &*variable("COMMAND") {
        "VERSION" => {
            Ok(Some(json!({ "cniVersion": "1.0.0", "supportedVersions": ["0.3.0", "0.3.1", "0.4.0", "1.0.0"] })))
        }
        "ADD" => {
            let config: Value = serde_json::from_reader(std::io::stdin())?;
            let made = config.get("prevResult").context("this plugin must follow the bridge")?;
            add(&path, &attachment(&variable("ARGS"), made)?).map(|()| Some(made.clone()))
        }
        "DEL" => {
            let _ = std::fs::remove_file(path);
            // The call alone has the agent look again.
            let _ = UnixStream::connect(POLICY_SOCKET);
            Ok(None)
        }
        _ => Ok(None),
    }
}

fn attachment(arguments: &str, made: &Value) -> Result<Attachment> {
    let Made { interfaces, ips } = Made::deserialize(made)?;
    let pairs = || arguments.split(';').filter_map(|pair| pair.strip_prefix("K8S_POD_")?.split_once('='));
    let [namespace, name, uid] = ["NAMESPACE", "NAME", "UID"]
        .map(|wanted| pairs().find(|(key, _)| *key == wanted).map(|(_, value)| value.into()).unwrap_or_default());
    // The bridge itself comes before its port.
    let port = interfaces.into_iter().rfind(|one| one.sandbox.is_none()).context("the bridge has made no port")?.name;
    Ok(Attachment { namespace, name, uid, port, ips: ips.iter().map(|one| one.address.addr()).collect() })
}

fn add(path: &str, attachment: &Attachment) -> Result<()> {
    for (earlier, _) in
        Attachment::all().iter().filter(|(_, other)| other.ips.iter().any(|ip| attachment.ips.contains(ip)))
    {
        let _ = std::fs::remove_file(earlier);
    }
    let json = serde_json::to_vec(attachment)?;
    files::write(path, &json, files::PUBLIC)?;
    let (mut agent, mut answer) =
        (UnixStream::connect(POLICY_SOCKET).context("the agent is not there")?, String::new());
    agent.set_read_timeout(Some(DEADLINE))?;
    agent.write_all(&json).and_then(|()| agent.shutdown(std::net::Shutdown::Write))?;
    agent.read_to_string(&mut answer).context("the agent does not answer")?;
    ensure!(answer == ADMITTED, "its NetworkPolicies are not in force yet: {answer}");
    Ok(())
}
