//! How soon `billet lab` is up, and what a large fleet does to one command and to an enrolment.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use billet_api::identity::record::Record;
use billet_api::ops::Status;
use billet_qemu::{Lab, network, wait_for};
use serde_json::json;

use super::report::Runs;
use super::{Measure, measure};
use crate::support::package::Home;
use crate::support::{Kit, Plan, Simulated, Site, get, http};

const FEW: usize = 50;
const MANY: usize = 5000;
const SAMPLES: usize = 21;
const PAGE: &str = "http://127.0.0.1:7445";

pub fn lab_up(kit: &Kit, rounds: u8) -> Result<Vec<Measure>> {
    network::ip("link set lo up")?;
    let (home, mut runs) = (Home::new(kit)?, Runs::default());
    for _ in 0..rounds.min(3) {
        let begun = Instant::now();
        home.run("billet lab up")?;
        runs.add_time(begun.elapsed());
        home.run("billet lab down")?;
    }
    Ok(vec![runs.measure("lab_up", "s", Some(90.0))])
}

/// Adds approved hosts with their reports, and waits until the server has them.
fn grow(site: &Site, from: usize, to: usize) -> Result<()> {
    let mut objects = Vec::new();
    for number in from..to {
        let statement = Simulated::with_serial(site, &format!("host-{number}"), &format!("S-{number}"))?.statement;
        let mut spec = json!(statement.signed);
        (spec["source"], spec["lastSeen"]) = (json!("192.0.2.9"), json!(std::time::UNIX_EPOCH.elapsed()?.as_secs()));
        let metadata = json!({ "name": statement.fingerprint.label(), "namespace": "kops-system" });
        objects
            .push(json!({ "apiVersion": "billet.dev/v1", "kind": "HostReport", "metadata": metadata, "spec": spec }));
        objects.push(Record::from(statement).to_value());
    }
    site.create_all(&objects)?;
    let line = format!("billet_hosts{{state=\"approved\"}} {to}\n");
    wait_for("the server to have them", 300, || Ok(get("http://127.0.0.1:7444/metrics")?.find(&line))).map(drop)
}

fn time(mut work: impl FnMut() -> Result<()>) -> Result<Runs> {
    let mut runs = Runs::default();
    for _ in 0..SAMPLES {
        let begun = Instant::now();
        work()?;
        runs.add_time(begun.elapsed());
    }
    Ok(runs)
}

fn one_command(site: &Site, host: &Simulated) -> Result<Runs> {
    let answer = serde_json::to_vec(&Status::default())?;
    time(|| {
        std::thread::scope(|scope| {
            let answering = scope.spawn(|| host.answer_once(answer.clone()));
            site.billet(&["status", "one"]).and_then(|_| answering.join().expect("a host does not panic"))
        })
    })
}

fn sign_in(site: &Site) -> Result<String> {
    site.account("viewer", "billet-reader")?;
    let request = http().post(format!("{PAGE}/sign-in")).config().max_redirects(0).build().header("origin", PAGE);
    let answer = request.send_form([("token", site.kubectl(&["create", "token", "viewer"])?.trim())])?;
    Ok(answer
        .headers()
        .get("set-cookie")
        .context("there is no cookie")?
        .to_str()?
        .split(';')
        .next()
        .unwrap_or_default()
        .into())
}

pub fn large(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let mut site = Site::with(kit, lab, &Plan { pods: "", ..Plan::DUAL })?;
    site.serve(&["--health=127.0.0.1:7444", "--review=127.0.0.1:7445"])?;
    let host = Simulated::new(&site, "one")?;
    host.approve(&site)?;
    grow(&site, 1, FEW)?;
    let among_few = one_command(&site, &host)?;
    grow(&site, FEW, MANY)?;
    let among_many = one_command(&site, &host)?;

    let begun = Instant::now();
    let listing = site.billet(&["host", "list"]).map(|_| begun.elapsed())?;

    let cookie = sign_in(&site)?;
    let load = || {
        let page = http().get(PAGE).header("cookie", &cookie).call()?.body_mut().read_to_string()?;
        ensure!(page.contains(&format!("Approved ({MANY})")), "{page}");
        Ok(())
    };
    let announce = || Ok(host.announce().map(drop)?);
    let (page, alone, is_over) = (time(load)?, time(announce)?, AtomicBool::new(false));
    let beside_pages = std::thread::scope(|scope| {
        let loading = scope.spawn(|| {
            std::iter::repeat_with(load).take_while(|_| !is_over.load(Ordering::Relaxed)).collect::<Result<()>>()
        });
        let mut runs = Runs::default();
        for _ in 0..SAMPLES {
            std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(20..80)));
            let begun = Instant::now();
            runs.add_time(
                announce().map(|()| begun.elapsed()).inspect_err(|_| is_over.store(true, Ordering::Relaxed))?,
            );
        }
        is_over.store(true, Ordering::Relaxed);
        loading.join().expect("a request does not panic").map(|()| runs)
    })?;
    Ok(vec![
        among_few.measure("one_command_50", "s", None),
        among_many.measure("one_command_5000", "s", None),
        measure("one_command_ratio", among_many.median() / among_few.median(), "ratio", Some(1.25)),
        page.measure("page_5000", "s", Some(1.0)),
        alone.measure("announce_5000", "s", None),
        beside_pages.measure("announce_beside_pages", "s", Some(0.05)),
        measure("host_list_5000", listing.as_secs_f64(), "s", None),
    ])
}
