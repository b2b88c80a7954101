//! Looking into a host that runs no kubelet: its shipped logs, probes and captures.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
use billet_qemu::network::{DOMAIN, IPV4, IPV6};
use billet_qemu::{Lab, Process, output, wait_for};
use serde_json::Value;

use crate::support::{Host, Kit, Site, refused};

pub const PACKAGES: [&str; 3] = ["rsyslog", "rsyslog-openssl", "tcpdump"];

fn rsyslog(site: &Site) -> Result<Process> {
    let (tools, at) = (site.kit.packages(&PACKAGES)?, |name: &str| site.lab.path(name).display().to_string());
    let settings = format!(
        "global(defaultNetstreamDriverCAFile=\"{}\" defaultNetstreamDriverCertFile=\"{pem}\" defaultNetstreamDriverKeyFile=\"{pem}\")\n\
         module(load=\"imtcp\" streamDriver.name=\"ossl\" streamDriver.mode=\"1\" streamDriver.authMode=\"anon\")\n\
         input(type=\"imtcp\" port=\"6514\")\n\
         template(name=\"parsed\" type=\"string\" string=\"%hostname% %app-name% %pri-text% %msg%\\n\")\n\
         action(type=\"omfile\" file=\"{}\" template=\"parsed\")\n",
        at("ca.crt"),
        at("received.log"),
        pem = at("logs.pem"),
    );
    let modules = ["site-rsyslog", "site-rsyslog-openssl"]
        .map(|input| tools.path(input).join("usr/lib/x86_64-linux-gnu/rsyslog/"));
    let mut command = tools.command("site-rsyslog", "rsyslogd")?;
    command
        .args(["-n", "-iNONE", "-f", &site.lab.write("rsyslog.conf", settings)?, "-M"])
        .arg(std::env::join_paths(modules)?);
    site.lab.spawn("rsyslog", command)
}

/// Gives the body of each request to /v1/logs. It turns the first away, as a collector that is busy does.
fn collector() -> Result<Receiver<Value>> {
    let (listener, (sender, bodies)) = (TcpListener::bind((IPV4, 4318))?, mpsc::channel());
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().flatten().enumerate() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<String> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
            let body = serde_json::from_reader(reader.take(length))
                .ok()
                .filter(|_| number > 0 && head[0] == "POST /v1/logs HTTP/1.1");
            let status = if body.is_some_and(|body| sender.send(body).is_ok()) { 200 } else { 503 };
            let _ = write!(&stream, "HTTP/1.1 {status} \r\ncontent-length: 2\r\n\r\n{{}}");
        }
    });
    Ok(bodies)
}

pub fn without_kubelet(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    lab.write("logs.pem", site.cluster.issue("logs", "none", &[&format!("logs.{DOMAIN}")])?)?;
    let (server, bodies, ca) = (rsyslog(&site)?, collector()?, std::fs::read_to_string(lab.path("ca.crt"))?);
    let config = format!(
        "[node]\nname = 'edge'\n[logs]\nsyslog = 'logs.{DOMAIN}:6514'\notlp = 'http://{IPV4}:4318/'\nca = \'\'\'{ca}\'\'\'"
    );
    let mut host = Host::boot(lab, &site.machine(1, &config)?)?;
    host.listed(&site)?;
    let received = || std::fs::read_to_string(lab.path("received.log")).unwrap_or_default();
    let arrives = |text: &str| {
        wait_for(&format!("{text:?} in rsyslog"), 120, || Ok(received().find(text))).with_context(received)
    };
    arrives("edge kernel kern.info [    0.000000] Linux version")?;
    arrives("INFO phase awaiting-approval")?;
    assert_eq!(received().lines().find(|line| line.starts_with("- ")), None, "a line names no host");
    let first = bodies.recv_timeout(std::time::Duration::from_secs(60))?;
    lab.write("otlp.log", first.to_string())?;
    assert!(first["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]["timeUnixNano"].is_string(), "{first}");
    assert!(
        ["Linux version", &host.fingerprint, "\"service.name\""].iter().all(|text| first.to_string().contains(text))
    );

    let prober = site.account("prober", "billet-prober")?;
    probes(&site, &prober)?;
    capture(&site, &prober)?;
    arrives("default:prober ordered a capture on eth0, of 192.0.2.1")?;
    assert!(site.server.as_ref().is_some_and(|server| server.log().contains("default:prober ordered a ping of")));

    // What is logged while rsyslog is away outlasts a reboot, and comes once.
    drop(server);
    site.billet(&["probe", "dns", "edge", &format!("meanwhile.{DOMAIN}")])?;
    site.diagnosed("edge", "approval", "not approved")?;
    host.vm.expect("cannot ship to logs.lab.test:6514")?;
    site.billet(&["reboot", "edge", "--wait"])?;
    let _server = rsyslog(&site)?;
    host.approve(&site)?;
    arrives("edge kubelet daemon.info I")?;
    let count = |text: &str| received().matches(text).count();
    assert_eq!(
        [count("ordered a look-up of meanwhile"), count("] Linux version"), count("operator: admin ordered a reboot")],
        [1, 2, 1]
    );
    Ok(())
}

fn probes(site: &Site, prober: &str) -> Result<()> {
    let probe = |words: &[&str]| site.json(&[&["probe"], words, &["--kubeconfig", prober]].concat());
    let outcomes = |all: Value| {
        Vec::from_iter(all.as_array().into_iter().flatten().map(|one| (one["target"].clone(), one["ok"] == true)))
    };
    for ip in [IPV4.to_string(), IPV6.to_string()] {
        wait_for("a reply", 60, || {
            Ok((outcomes(probe(&["ping", "edge", &ip])?) == vec![(ip.as_str().into(), true); 3]).then_some(()))
        })?;
    }
    assert!(probe(&["dns", "edge", DOMAIN])?[0]["detail"].to_string().contains(&IPV6.to_string()));
    assert_eq!(outcomes(probe(&["dns", "edge", "absent.test"])?), [("absent.test".into(), false)]);
    assert_eq!(outcomes(probe(&["tcp", "edge", "192.0.2.1:6443"])?), [("192.0.2.1:6443".into(), true)]);
    assert!(probe(&["tcp", "edge", "192.0.2.1:9"])?[0]["detail"].to_string().contains("refused"));
    assert_eq!(site.command(&["probe", "tcp", "edge", "192.0.2.1:9"]).output()?.status.code(), Some(1));

    let operator = site.account("operator", "billet-operator")?;
    refused(
        &mut site.command(&["probe", "dns", "edge", DOMAIN, "--kubeconfig", &operator]),
        "cannot create resource \"hostprobes\"",
    )?;
    refused(&mut site.command(&["logs", "edge", "--kubeconfig", prober]), "cannot create resource \"hostqueries\"")
}

fn capture(site: &Site, prober: &str) -> Result<()> {
    let file = site.lab.path("edge.pcap").display().to_string();
    let pcap = |more: &[&str]| site.command(&[&["pcap", "edge", "-w", &file, "--kubeconfig", prober], more].concat());
    refused(&mut pcap(&["--link=eth9"]), "there is no link \"eth9\"")?;
    let running =
        site.until_it_says("pcap", pcap(&["--link=eth0", "--address=192.0.2.1", "--duration=8s"]), "capturing on")?;
    site.billet(&["probe", "ping", "edge", "192.0.2.1"])?;
    wait_for("the capture to end", 60, || Ok((!running.is_running()).then_some(())))?;
    refused(&mut pcap(&[]), "it is there already")?;
    let mut tcpdump = site.kit.packages(&PACKAGES)?.command("site-tcpdump", "tcpdump")?;
    let shown = output(tcpdump.args(["-n", "-Z", "root", "-r", &file]))?;
    let count = |text: &str| shown.matches(text).count();
    // Its own stream would have added packets without end.
    assert!((count("ICMP echo request"), count("ICMP echo reply")) == (3, 3) && shown.lines().count() < 200, "{shown}");
    Ok(())
}
