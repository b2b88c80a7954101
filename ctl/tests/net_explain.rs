//! `billet net explain` on the output of `ip`, for the ways in which nodes have been seen to get the wrong address.

use std::process::Command;

use serde_json::{Value, json};

/// A config, links and routes; the node IPs, and part of a reason.
type Case<'a> = (&'a str, &'a [&'a str], &'a [Value], &'a str, &'a str);

/// From `NAME [KIND] [master=BRIDGE] [down]: ADDRESS [FLAG]..., ...`.
fn link(text: &str) -> Value {
    let (head, addresses) = text.split_once(": ").unwrap_or((text, ""));
    let mut words = head.split(' ');
    let mut link =
        json!({ "ifname": words.next(), "flags": ["UP", "LOWER_UP"], "operstate": "UP", "link_type": "ether" });
    for word in words {
        match word.split_once('=') {
            Some((key, value)) => link[key] = json!(value),
            None if word == "down" => (link["flags"], link["operstate"]) = (json!(["NO-CARRIER", "UP"]), json!("DOWN")),
            None => link["linkinfo"] = json!({ "info_kind": word }),
        }
    }
    let address = |text: &str| {
        let mut words = text.split(' ');
        let (ip, length) = words.next().unwrap().split_once('/').unwrap();
        let mut entry = json!({ "local": ip, "prefixlen": length.parse::<u8>().unwrap(), "scope": "global" });
        words.for_each(|flag| entry[flag] = json!(true));
        entry
    };
    link["addr_info"] = addresses.split(", ").filter(|text| !text.is_empty()).map(address).collect();
    link
}

fn run(files: &[(&str, Vec<u8>)], json: bool) -> (i32, String, String) {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_billet")));
    command.args(["net", "explain"]).args(json.then_some("--json")).current_dir(folder.path());
    for (index, (flag, bytes)) in files.iter().enumerate() {
        std::fs::write(folder.path().join(format!("{flag}{index}")), bytes).unwrap();
        command.args([format!("--{flag}"), format!("{flag}{index}")]);
    }
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn explain(config: &str, links: &[&str], routes: &[Value]) -> (i32, Value) {
    let addresses = links.iter().copied().map(link).collect::<Value>().to_string();
    let mut files = vec![("addr", addresses.into_bytes()), ("config", format!("version = 1\n{config}").into())];
    files.extend(routes.iter().map(|route| ("route", json!([route]).to_string().into_bytes())));
    let (status, output, errors) = run(&files, true);
    (status, serde_json::from_str(&output).expect(&errors))
}

fn via(gateway: &str, link: &str) -> Value {
    json!({ "dst": "default", "gateway": gateway, "dev": link, "flags": [] })
}

#[test]
fn the_link_to_the_bmc_gives_no_node_ip_of_either_family() {
    for bmc in [
        "idrac: 169.254.1.2/24, fde1:53ba:e9a0:de11::5/64 dynamic",
        "eth3: fde1:53ba:e9a0:de11::5/64 dynamic",
        "usb0 parentbus=usb: 169.254.9.2/24, fd00:9::2/64",
        "enp1s0f4u4: 16.1.15.2/30 dynamic",
    ] {
        let (_, answer) = explain("", &["eno1: 192.0.2.93/24", bmc], &[via("192.0.2.1", "eno1")]);
        assert_eq!(answer["nodeIPs"], json!(["192.0.2.93"]), "{answer}");
        assert!(answer["reasons"].to_string().contains("BMC"), "{answer}");
        let (_, answer) = explain("", &["eno1: 2001:db8::93/64", bmc], &[]);
        assert_eq!(answer["nodeIPs"], json!(["2001:db8::93"]), "{answer}");
    }
}

#[test]
fn the_right_addresses_are_chosen_and_the_reasons_say_what_was_not() {
    let unnumbered =
        json!({ "dst": "default", "nexthops": [{ "via": { "family": "inet6", "host": "fe80::1" }, "dev": "vlan1" }] });
    let dead = json!({ "dst": "default", "gateway": "172.22.1.1", "dev": "eno1", "flags": ["linkdown"] });
    let overlays = [
        "fan-252 bridge: 252.6.0.1/8",
        "br-0123456789ab bridge: 172.18.0.1/16",
        "flannel.1 vxlan: 10.244.0.0/32",
        "cilium_host veth: 10.0.0.9/32",
        "mesh wireguard: 10.0.7.1/24, fd00:77::10/64",
        "vpn link_type=none: 10.0.8.1/32",
        "guests bridge: 10.0.3.1/24",
        "guest0 veth master=guests",
        "kube-ipvs0 dummy: 10.96.0.1/32",
        "eth0: 10.5.0.6/16 dynamic",
    ];
    let vlans = ["eth0: 203.0.113.5/24", "eth0.10 vlan: 10.0.10.5/24"];
    let cases: [Case; 21] = [
        ("node.ip_subnets = ['10.0.0.0/16']", &["eth0: 10.0.1.1/32", "eth1: 10.0.1.2/24 dynamic"], &[], "10.0.1.2", ""),
        ("", &["eth0: 10.0.1.1/24, 10.0.1.2/24 dynamic secondary"], &[via("10.0.1.254", "eth0")], "10.0.1.2", ""),
        ("", &["eth0: fd00:1::5eff:fe00:5301/64, fd00:1::f14c:0:0:1/128"], &[], "fd00:1::f14c:0:0:1", ""),
        (
            "",
            &["eth0: 10.0.1.2/24, 203.0.113.2/32"],
            &[json!({ "dst": "default", "dev": "eth0", "prefsrc": "203.0.113.2" })],
            "203.0.113.2",
            "",
        ),
        (
            "node.ip_subnets = ['10.0.0.0/16']",
            &["eth1: 10.0.1.100/32, 10.0.1.2/24 dynamic"],
            &[],
            "10.0.1.2",
            "10.0.1.100 on eth1 looks like a floating",
        ),
        (
            "",
            &["eth0: 192.168.1.50/24, 192.168.1.10/32, 192.168.1.9/24 secondary"],
            &[via("192.168.1.1", "eth0")],
            "192.168.1.50",
            "",
        ),
        ("", &["eth0: 203.0.113.2/32 dynamic, 198.51.100.1/32"], &[via("198.51.100.1", "eth0")], "203.0.113.2", ""),
        (
            "",
            &["eth0: fd00:1::5eff:fe00:5301/64 dynamic mngtmpaddr, fd00:1::f14c:0:0:1/128"],
            &[],
            "fd00:1::f14c:0:0:1",
            "no IPv6 default route",
        ),
        ("", &["eth0: 2001:db8::1/128, 2001:db8::5/64"], &[], "2001:db8::5", ""),
        (
            "",
            &["eth0: 2001:db8::1/64 temporary dynamic, 2001:db8::2/64 dadfailed, 2001:db8::3/64 dynamic"],
            &[],
            "2001:db8::3",
            "is temporary",
        ),
        (
            "node.ips = ['fd00:1::230']",
            &["eth0: 192.168.0.230/24, 2001:db8:a::230/64 dynamic, fd00:1::230/64"],
            &[via("192.168.0.1", "eth0"), via("fe80::1", "eth0")],
            "192.168.0.230 fd00:1::230",
            "2001:db8:a::230 on eth0 is not the one in node.ips",
        ),
        (
            "",
            &["lo: 127.0.0.1/8, 192.0.2.7/32", "vlan1 vlan: fe80::5/64", "mgmt: 10.1.0.5/24"],
            &[unnumbered],
            "192.0.2.7",
            "on a loopback",
        ),
        ("", &["eth0: 192.168.50.10/24"], &[], "192.168.50.10", "needs a route that covers the service range"),
        (
            "",
            &["eno1 down: 172.22.1.10/24", "enp2s0: 172.22.1.60/24 dynamic"],
            &[dead, via("172.22.1.1", "enp2s0")],
            "172.22.1.60",
            "no carrier",
        ),
        ("", &overlays, &[via("10.0.7.254", "mesh")], "10.5.0.6", "252.6.0.1 on fan-252 belongs to an overlay"),
        ("node.ip_subnets = ['10.0.0.0/16']", &overlays, &[], "", "10.0.3.1 on guests belongs to an overlay"),
        ("node.ips = ['10.0.7.1']", &overlays, &[], "10.0.7.1", "is named in node.ips"),
        ("", &vlans, &[via("203.0.113.1", "eth0")], "203.0.113.5", "10.0.10.5 on eth0.10 ranks lower"),
        ("node.ip_subnets = ['10.0.0.0/8']", &vlans, &[via("203.0.113.1", "eth0")], "10.0.10.5", ""),
        ("node.ip_families = 'ipv6-primary'", &vlans[..1], &[], "", "the host waits for an IPv6 address"),
        (
            "node.ip_families = 'dual-stack'",
            &["a: 192.0.2.5/24", "b: 192.0.2.5/24"],
            &[via("192.0.2.1", "b")],
            "192.0.2.5",
            "single-stack",
        ),
    ];
    for (config, links, routes, ips, reason) in cases {
        let (status, answer) = explain(config, links, routes);
        assert_eq!(
            (status, &answer["nodeIPs"]),
            (ips.is_empty().into(), &ips.split_whitespace().collect()),
            "{answer:#}"
        );
        assert!(answer["reasons"].to_string().contains(reason), "{answer:#}");
    }
}

#[test]
fn a_default_route_counts_for_its_own_family_and_table() {
    let links = ["a: 192.0.2.5/24, 2001:db8:a::5/64", "b: 10.0.0.5/24, 2001:db8:b::5/64"];
    let routes = [
        json!({ "dst": "default", "dev": "b", "metric": 9, "pref": "medium" }),
        json!({ "dst": "default", "dev": "a", "metric": 9, "scope": "link" }),
        json!({ "dst": "default", "dev": "b", "gateway": "10.0.0.1", "table": "100" }),
        json!({ "type": "unreachable", "dst": "default", "dev": "a", "pref": "medium" }),
    ];
    assert_eq!(explain("", &links, &routes).1["nodeIPs"], json!(["192.0.2.5", "2001:db8:b::5"]));
}

#[test]
fn output_as_people_save_it_reads_like_the_original() {
    let clean = format!("{:#}\n", json!([{}, link("eth0\u{1b}[2J: 2001:db8::5/64")]));
    let wide: Vec<u8> = [0xff, 0xfe].into_iter().chain(clean.encode_utf16().flat_map(u16::to_le_bytes)).collect();
    let expected = run(&[("addr", clean.clone().into()), ("route", b"[]".into())], false);
    assert!(expected.1.starts_with("Node IPs: 2001:db8::5\n") && !expected.1.contains('\x1b'), "{expected:?}");
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n").replace("db8", "DB8")).into(),
        wide,
        format!("[]\n{clean}").into(),
    ] {
        assert_eq!(run(&[("addr", saved), ("route", b"\n".into())], false), expected);
    }
}

#[test]
fn other_files_are_refused_with_their_name_field_and_cause() {
    let good = json!([link("eth0: 192.0.2.5/24")]).to_string();
    let routes = json!([via("192.0.2.1", "eth0")]).to_string();
    for (addresses, routes, error) in [
        ("", "[]", "addr0: the file is empty"),
        ("[]", "[]", "there is no node IP"),
        ("1: lo: <LOOPBACK,UP>", "[]", "expected the output of `ip -d -j addr`"),
        (&good[..40], "[]", "addr0:1: "),
        (&good.replace("192.0.2.5", "192.0.2"), "[]", "addr0:1: [0].addr_info[0].local: invalid IP address"),
        (&good.replace("24", "33"), "[]", "addr0: [0].addr_info[0].prefixlen: too long"),
        (r#"[{"ifname": "eth0"}]"#, "[]", "addr0: [0].addr_info: missing"),
        (&routes, "[]", "addr0: [0].ifname: missing"),
        (&good, &good, "route1: [0].dst: missing; expected the output of `ip -j route`"),
        (&good, &r#"[{"nexthops":"#.repeat(1000), "recursion limit"),
        (&" ".repeat(17 << 20), "[]", "larger than the limit"),
    ] {
        let (status, _, errors) = run(&[("addr", addresses.into()), ("route", routes.into())], true);
        assert!(status == 1 && errors.contains(error), "{errors}");
    }
}
