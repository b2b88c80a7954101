//! What `billet host approve` grants and says, against a real API server.

use std::process::{Child, Command, Output, Stdio};

use anyhow::Result;
use billet_api::identity::record::Record;
use billet_qemu::{Lab, output};
use serde_json::{Value, json};

use super::ranges::{PLAN, pool};
use crate::support::{Kit, Simulated, Site, refused, words};

const ROLE: &str = "node-role.kubernetes.io/control-plane";

pub fn granted(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &PLAN)?;
    only_what_is_signed(&site)?;
    one_name_for_a_key(&site, "plain")?;
    repeated(&site)?;
    closed_pipe(&site)?;
    site.apply(&pool("gpu", json!({ "cidr": "10.244.0.0/16", "instanceGroup": "gpu" })))?;
    unserved_group(&site)?;
    one_name_for_a_key(&site, "pooled")?;
    assert_eq!(site.kubectl(&words("get configmap -n kops-system billet-pod-ranges -o jsonpath={.data}"))?, "");
    Ok(())
}

/// The entries of `billet host list` that have this machine's key.
pub fn entries_of(site: &Site, host: &Simulated) -> Result<Vec<Value>> {
    Ok(site.hosts()?.into_iter().filter(|entry| entry["fingerprint"] == host.fingerprint()).collect())
}

fn at_once(mut commands: Vec<Command>) -> Result<Vec<Output>> {
    let start = |command: &mut Command| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let running = commands.iter_mut().map(start).collect::<Result<Vec<Child>, _>>()?;
    Ok(running.into_iter().map(Child::wait_with_output).collect::<Result<_, _>>()?)
}

fn only_what_is_signed(site: &Site) -> Result<()> {
    let doctored = |host: &Simulated| {
        let record = Record {
            name: "chosen".parse().map_err(anyhow::Error::msg)?,
            labels: [(ROLE.into(), String::new())].into(),
            annotations: [("billet.dev/taints".into(), "a:NoSchedule".into())].into(),
            instance_group: Some("masters".into()),
            pod_cidrs: vec!["10.244.200.0/24".parse()?],
            statement: host.statement.clone(),
        };
        site.lab.write("doctored.yaml", record.to_yaml())
    };
    let granted = |host: &Simulated| {
        let entry = entries_of(site, host)?.remove(0);
        anyhow::Ok(json!([entry["name"], entry["labels"], entry["taints"], entry["instanceGroup"], entry["podCIDRs"]]))
    };
    let old = Simulated::new(site, "own")?;
    let approve = ["host", "approve", &doctored(&old)?, "--fingerprint", &old.fingerprint(), "--name", "chosen"];
    site.billet(&approve)?;
    assert_eq!(granted(&old)?, json!(["chosen", {}, [], null, []]));

    // Neither the old Host's file nor the new machine's adds to what the cluster has granted.
    let new = Simulated::new(site, "new")?;
    let replace =
        ["host", "replace", &doctored(&old)?, "--record", &new.file(site)?, "--fingerprint", &new.fingerprint()];
    let said = site.command(&replace).output()?;
    assert!(said.status.success() && String::from_utf8(said.stderr)?.contains("acting on"));
    assert_eq!(granted(&new)?, json!(["chosen", {}, [], null, []]));
    let file = doctored(&new)?;
    site.billet(&["host", "replace", &file, "--record", &file, "--fingerprint", &new.fingerprint()])?;
    assert_eq!(granted(&new)?, json!(["chosen", {}, [], null, []]));
    Ok(())
}

/// Of several approvals of one key at once, each under another name, all but one are refused.
fn one_name_for_a_key(site: &Site, prefix: &str) -> Result<()> {
    for round in 0..5 {
        let host = Simulated::new(site, "racer")?;
        let approval = |side| host.approval(site, &format!("--instance-group gpu --name {prefix}-{round}-{side}"));
        let outputs = at_once((0..2 + round % 2).map(approval).collect::<Result<_>>()?)?;
        let (won, lost): (Vec<&Output>, Vec<&Output>) = outputs.iter().partition(|output| output.status.success());
        let entries = entries_of(site, &host)?;
        assert!(won.len() == 1 && entries.len() == 1 && entries[0]["state"] == "approved", "{outputs:?} {entries:?}");
        let winner = entries[0]["name"].as_str().unwrap_or_default();
        assert!(won[0].stdout.starts_with(format!("{winner} approved").as_bytes()), "{outputs:?}");
        for output in lost {
            let says_who = String::from_utf8_lossy(&output.stderr).contains(&format!("approved as {winner}"));
            assert!(output.status.code() == Some(1) && output.stdout.is_empty() && says_who, "{output:?}");
        }
    }
    Ok(())
}

/// The same command again, at once or later, succeeds and says so, even with another machine waiting under the name.
fn repeated(site: &Site) -> Result<()> {
    let host = Simulated::with_serial(site, "twin", "S-1")?;
    host.announce()?;
    Simulated::with_serial(site, "twin", "S-2")?.announce()?;
    let fingerprint = host.fingerprint().replace('-', "\u{2013}");
    let approve =
        |name: &str| site.command(&["host", "approve", "twin", "--fingerprint", &fingerprint, "--name", name]);
    let outputs = at_once(vec![approve("first"), approve("first")])?;
    let mut said: Vec<_> = outputs.iter().map(|output| String::from_utf8_lossy(&output.stdout)).collect();
    said.sort();
    let again = "first was already approved (serial S-1, no group, no pod range)\n";
    assert_eq!(said, ["first approved (serial S-1, no group, no pod range)\n", again], "{outputs:?}");
    assert_eq!(output(&mut approve("first"))?, again);
    refused(&mut approve("second"), "this key is already approved as first")
}

/// `billet host approve LIST | head`, with a reader that has left before the first line.
fn closed_pipe(site: &Site) -> Result<()> {
    let mut list = String::from("fingerprint\n");
    let mut records = String::new();
    for number in 0..20 {
        let host = Simulated::new(site, &format!("piped-{number}"))?;
        list += &format!("{}\n", host.fingerprint());
        records += &format!("---\n{}", Record::from(host.statement).to_yaml());
    }
    let list = site.lab.write("hosts.csv", list)?;
    let records = site.lab.write("records.yaml", records)?;
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    assert!(site.command(&["host", "approve", &list, "--records", &records]).stdout(writer).status()?.success());
    let is_piped = |entry: &&Value| entry["name"].as_str().is_some_and(|name| name.starts_with("piped-"));
    assert_eq!(site.hosts()?.iter().filter(is_piped).count(), 20);
    Ok(())
}

fn unserved_group(site: &Site) -> Result<()> {
    let host = Simulated::with_serial(site, "trainer", "S-3")?;
    refused(&mut host.approval(site, "--instance-group gpus")?, "no PodPool serves the instance group gpus")?;
    refused(&mut host.approval(site, "")?, "no PodPool serves hosts without an instance group")?;

    // An approval that the API server turns down leaves the key free for another name.
    site.kubectl(&words("create role no-hosts -n kops-system --verb=get,update --resource=configmaps"))?;
    site.kubectl(&words(
        "create rolebinding no-hosts -n kops-system --role=no-hosts --serviceaccount=default:limited",
    ))?;
    let limited = format!("--no-pod-cidr --name other --kubeconfig {}", site.account("limited", "billet-reader")?);
    refused(&mut host.approval(site, &limited)?, "cannot write the Host")?;

    let said = output(&mut host.approval(site, "--instance-group gpu")?)?;
    assert_eq!(said, "trainer approved (serial S-3, group gpu, pod range 10.244.0.0/24)\n");
    let said = output(&mut Simulated::new(site, "own-ipam")?.approval(site, "--instance-group edge --no-pod-cidr")?)?;
    assert_eq!(said, "own-ipam approved (no serial, group edge, no pod range)\n");
    Ok(())
}
