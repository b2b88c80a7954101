//! What a host does with a web server that lies. The operator plans from an honest copy.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use billet_qemu::network::IPV4;
use billet_qemu::{Lab, output};
use serde_json::{Value, json};

use super::{in_order, one_host};
use crate::support::Kit;
use crate::support::shop::marked;

/// Serves a folder as the plainest web servers do, which know nothing of ranges.
fn serve_whole_files(folder: PathBuf) -> Result<String> {
    let listener = TcpListener::bind((IPV4, 0))?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default().trim_start_matches('/');
            let body = fs::read(folder.join(path)).unwrap_or_default();
            let _ = write!(stream, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", body.len())
                .and_then(|()| stream.write_all(&body));
        }
    });
    Ok(url)
}

pub fn refused(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, host) = one_host(kit, lab, "")?;
    site.publish("0.9.0", &marked("0.9.0"), &[])?;
    let manifest = site.publish("2.0.0", &marked("2.0.0"), &[])?;
    let (honest, served) = (lab.path("releases"), lab.path("served"));
    let by_old_key = fs::read(honest.join("releases/2.0.0.json"))?;
    output(&mut site.release(&["key", "next.key"]))?;
    output(&mut site.release(&["rotate", "--to", "next.key"]))?;
    output(std::process::Command::new("cp").arg("-r").args([&honest, &served]))?;
    let fleet = json!({ "release": "2.0.0", "url": serve_whole_files(served.clone())? });
    let roll_out = || site.roll_out(site.reconcile(&fleet, &["--releases", &honest.to_string_lossy()])?);

    let (signed, text) = ("releases/2.0.0.json", fs::read_to_string(honest.join("releases/2.0.0.json"))?);
    let blob =
        |kind: &str| anyhow::Ok(format!("blobs/{}", manifest["root"][kind]["sha256"].as_str().context("no hash")?));
    let damaged = |path: &str| {
        fs::read(honest.join(path)).map(|bytes| [&bytes[..bytes.len() - 1], &[!bytes[bytes.len() - 1]]].concat())
    };
    let (index, root) = (blob("index")?, blob("whole")?);
    let mut altered_root = fs::read(honest.join(&root))?;
    let top_of_tree = usize::try_from(manifest["rootBlocks"].as_u64().context("no size")? + 1)? * 4096;
    altered_root[top_of_tree] ^= 1;
    for (path, bytes, cause) in [
        (signed, manifest.to_string().into_bytes(), "it is not signed"),
        (signed, text.replace("1.34", "1.33").into_bytes(), "signature: it does not match"),
        (signed, fs::read(honest.join("releases/0.9.0.json"))?, "this is a copy of releases/0.9.0.json"),
        (signed, by_old_key, "which is not a trusted release key"),
        (&index, damaged(&index)?, "it was altered after signing"),
        (&root, altered_root, "it was altered after signing"),
    ] {
        fs::write(served.join(path), bytes)?;
        let (is_done, said) = roll_out()?;
        ensure!(!is_done, "{said}");
        in_order(&said, &["could not be updated", &host.name, path])
            .and(in_order(&said, &["could not be updated", cause]))?;
        fs::copy(honest.join(path), served.join(path))?;
    }

    // A spec for an older release, which `billet reconcile` would not have given.
    let mut spec = site.rollout()?["spec"].take();
    (spec["id"], spec["target"]["release"]) = (json!(spec["id"].as_u64().context("no id")? + 1), json!("0.9.0"));
    site.kubectl(&[
        "patch",
        "rollout",
        "default",
        "-n",
        "kops-system",
        "--type=merge",
        "-p",
        &json!({ "spec": spec }).to_string(),
    ])?;
    host.vm.expect("release 0.9.0 is older than 1.0.0")?;
    assert_eq!((host.vm.boots(), &site.get("node", &host.name)?["spec"]["unschedulable"]), (1, &Value::Null));

    let (is_done, said) = roll_out()?;
    ensure!(is_done, "{said}");
    let next = output(&mut site.release(&["key", "next.key"]))?;
    assert_eq!(site.settled_on(&host.fingerprint, "2.0.0")?["keys"], json!([next.trim()]));
    Ok(())
}
