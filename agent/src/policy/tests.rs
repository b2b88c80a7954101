//! The compiled rules against the API's own words, on random clusters. The two share no code but the parser of JSON.

use std::net::IpAddr;

use billet_sys::nft::{self, Table, Tables};
use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::compile::{self, Cluster, MAX_RULES};
use super::objects::{self, ByKey};
use crate::model::attachment::Attachment;
use crate::probe::object::Object;

const NAMESPACES: [&str; 3] = ["a", "a-b", "ab"];
const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
const OUTSIDERS: [&str; 2] = ["192.0.2.9", "2001:db8::9"];

#[derive(Clone, Copy, Debug)]
struct Packet {
    from: IpAddr,
    to: IpAddr,
    protocol: &'static str,
    port: u64,
}

/// As the API server would list them. The first pods are this host's.
struct World {
    namespaces: Vec<Value>,
    pods: Vec<Value>,
    policies: Vec<Value>,
    local: usize,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn ips(pod: &Value) -> Vec<IpAddr> {
    items(&pod["status"]["podIPs"]).iter().map(|one| one["ip"].as_str().unwrap().parse().unwrap()).collect()
}

fn digest<T>(all: &[Value], digest: fn(&Object) -> std::sync::Arc<T>) -> ByKey<T> {
    let objects = all.iter().map(|one| serde_json::from_value::<Object>(one.clone()).unwrap());
    objects.map(|object| (object.metadata.key(), digest(&object))).collect()
}

fn pod(number: usize, namespace: &str, labels: &Value, ports: &Value) -> Value {
    let ips = [
        format!("10.244.{}.{}", number / 4 % 256, number % 4 + number / 1024 * 4 + 2),
        format!("fd00:{:x}::{number:x}:2", number / 4),
    ];
    json!({
        "metadata": { "namespace": namespace, "name": format!("p{number}"), "uid": number.to_string(), "labels": labels },
        "spec": { "containers": [{ "ports": ports }] },
        "status": { "podIPs": ips.map(|ip| json!({ "ip": ip })) },
    })
}

impl World {
    fn attachments(&self) -> Vec<Attachment> {
        let attachment = |pod: &Value| {
            let [namespace, name, uid] =
                ["namespace", "name", "uid"].map(|key| pod["metadata"][key].as_str().unwrap().to_owned());
            Attachment { port: format!("veth{uid}"), namespace, name, uid, ips: ips(pod) }
        };
        self.pods[..self.local].iter().map(attachment).collect()
    }

    fn compile_for(&self, attachments: &[Attachment]) -> Result<Tables, String> {
        compile::compile(&Cluster {
            policies: &digest(&self.policies, objects::policy),
            namespaces: &digest(&self.namespaces, objects::namespace),
            pods: &digest(&self.pods, objects::pod),
            attachments,
        })
    }

    fn compile(&self) -> Tables {
        self.compile_for(&self.attachments()).unwrap()
    }
}

mod random {
    use super::*;

    fn some(rng: &mut Rng, most: usize, make: fn(&mut Rng) -> Value) -> Value {
        (0..rng.usize(..=most)).map(|_| make(rng)).collect()
    }

    fn pick(rng: &mut Rng, all: &[&str]) -> Value {
        json!(rng.choice(all).unwrap())
    }

    fn labels(rng: &mut Rng) -> Value {
        let keys: Vec<&str> = ["app", "app.io/tier", "ap"].into_iter().filter(|_| rng.bool()).collect();
        keys.into_iter().map(|key| (key, pick(rng, &["x", "y", ""]))).collect()
    }

    fn selector(rng: &mut Rng) -> Value {
        let requirement = |rng: &mut Rng| {
            let (key, operator) = (pick(rng, &["app", "ap"]), pick(rng, &["In", "NotIn", "Exists", "DoesNotExist"]));
            let values =
                operator.as_str().unwrap().ends_with("In").then(|| [pick(rng, &["x", ""]), pick(rng, &["x", "y"])]);
            json!({ "key": key, "operator": operator, "values": values.map_or(Vec::new(), Vec::from) })
        };
        match rng.u8(..4) {
            0 => json!({}),
            1 => json!({ "matchLabels": { "app": pick(rng, &["x", "y", ""]) } }),
            2 => json!({ "matchExpressions": some(rng, 2, requirement) }),
            _ => json!({ "matchLabels": labels(rng), "matchExpressions": some(rng, 1, requirement) }),
        }
    }

    fn peer(rng: &mut Rng) -> Value {
        let blocks = [
            json!({ "cidr": "0.0.0.0/0", "except": ["10.244.0.0/16", "10.244.1.0/24"] }),
            json!({ "cidr": "10.244.0.0/16", "except": ["10.244.0.2/32", "10.244.1.4/31"] }),
            json!({ "cidr": "10.244.1.7/24" }),
            json!({ "cidr": "::/0", "except": ["fd00::/64"] }),
            json!({ "cidr": "fd00:1::/32" }),
        ];
        match rng.u8(..4) {
            0 => json!({ "podSelector": selector(rng) }),
            1 => json!({ "namespaceSelector": selector(rng) }),
            2 => json!({ "podSelector": selector(rng), "namespaceSelector": selector(rng) }),
            _ => json!({ "ipBlock": rng.choice(blocks) }),
        }
    }

    fn port(rng: &mut Rng) -> Value {
        let (protocol, first) = (pick(rng, &PROTOCOLS), rng.u16(80..84));
        match rng.u8(..6) {
            0 => json!({ "protocol": protocol }),
            1 | 2 => json!({ "protocol": protocol, "port": first }),
            3 => json!({ "protocol": protocol, "port": first, "endPort": rng.u16(first..84) }),
            _ => json!({ "protocol": protocol, "port": pick(rng, &["web", "dns"]) }),
        }
    }

    pub fn world(rng: &mut Rng) -> World {
        let named = |rng: &mut Rng| {
            let port = |name: &str| json!({ "name": name, "protocol": pick(rng, &PROTOCOLS), "containerPort": rng.u16(80..84) });
            json!(["web", "dns", ""].map(port))
        };
        let policy = |number: usize, rng: &mut Rng| {
            let spec = json!({
                "podSelector": selector(rng),
                "policyTypes": rng.choice([&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]]),
                "ingress": some(rng, 2, |rng| json!({ "from": some(rng, 2, peer), "ports": some(rng, 3, port) })),
                "egress": some(rng, 2, |rng| json!({ "to": some(rng, 2, peer), "ports": some(rng, 3, port) })),
            });
            json!({ "metadata": { "namespace": pick(rng, &NAMESPACES), "name": number.to_string() }, "spec": spec })
        };
        World {
            namespaces: NAMESPACES.map(|name| json!({ "metadata": { "name": name, "labels": labels(rng) } })).into(),
            pods: (0..8)
                .map(|number| pod(number, rng.choice(NAMESPACES).unwrap(), &labels(rng), &named(rng)))
                .collect(),
            policies: (0..rng.usize(1..7)).map(|number| policy(number, rng)).collect(),
            local: 4,
        }
    }
}

/// What the API's documentation says of a packet.
mod reference {
    use super::*;

    fn selects(selector: &Value, object: &Value) -> bool {
        let labels = &object["metadata"]["labels"];
        let holds = |one: &Value| {
            let value = &labels[one["key"].as_str().unwrap()];
            match one["operator"].as_str().unwrap() {
                "In" => items(&one["values"]).contains(value),
                "NotIn" => !items(&one["values"]).contains(value),
                operator => value.is_null() == (operator == "DoesNotExist"),
            }
        };
        selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
            && items(&selector["matchExpressions"]).iter().all(holds)
    }

    fn owner(world: &World, ip: IpAddr) -> Option<&Value> {
        world.pods.iter().find(|pod| ips(pod).contains(&ip))
    }

    fn is_peer(world: &World, peer: &Value, home: &Value, ip: IpAddr) -> bool {
        let has = |range: &Value| range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&ip);
        if let Some(block) = peer.get("ipBlock") {
            return has(&block["cidr"]) && !items(&block["except"]).iter().any(has);
        }
        let Some(pod) = owner(world, ip) else { return false };
        let namespace =
            world.namespaces.iter().find(|one| one["metadata"]["name"] == pod["metadata"]["namespace"]).unwrap();
        let is_in =
            peer.get("namespaceSelector").map_or(namespace["metadata"]["name"] == *home, |one| selects(one, namespace));
        is_in && selects(&peer["podSelector"], pod)
    }

    fn is_port(world: &World, port: &Value, packet: Packet) -> bool {
        let declared = owner(world, packet.to).map_or(&[][..], |pod| items(&pod["spec"]["containers"][0]["ports"]));
        port["protocol"] == packet.protocol
            && match &port["port"] {
                Value::Null => true,
                name @ Value::String(_) => declared
                    .contains(&json!({ "name": name, "protocol": packet.protocol, "containerPort": packet.port })),
                first => (first.as_u64()..=port["endPort"].as_u64().or(first.as_u64())).contains(&Some(packet.port)),
            }
    }

    /// Only this host's pods count: the other end's host judges for it.
    pub fn allows(world: &World, packet: Packet) -> bool {
        let sides = [
            ("Egress", "egress", "to", packet.from, packet.to),
            ("Ingress", "ingress", "from", packet.to, packet.from),
        ];
        sides.into_iter().all(|(kind, rules, peers, own, other)| {
            let Some(pod) = world.pods[..world.local].iter().find(|pod| ips(pod).contains(&own)) else { return true };
            let home = &pod["metadata"]["namespace"];
            let specs =
                world.policies.iter().filter(|one| one["metadata"]["namespace"] == *home).map(|one| &one["spec"]);
            let specs: Vec<&Value> = specs
                .filter(|spec| items(&spec["policyTypes"]).contains(&json!(kind)) && selects(&spec["podSelector"], pod))
                .collect();
            let any =
                |list: &Value, fits: &dyn Fn(&Value) -> bool| items(list).is_empty() || items(list).iter().any(fits);
            let admits = |rule: &Value| {
                any(&rule[peers], &|peer| is_peer(world, peer, home, other))
                    && any(&rule["ports"], &|port| is_port(world, port, packet))
            };
            specs.is_empty() || own == other || specs.iter().flat_map(|spec| items(&spec[rules])).any(admits)
        })
    }
}

/// What the kernel would do with the first packet of a connection, going by the rules' text.
mod kernel {
    use super::*;

    fn address(header: &str, field: &str, packet: Packet) -> Option<IpAddr> {
        Some(if field == "saddr" { packet.from } else { packet.to }).filter(|ip| ip.is_ipv4() == (header == "ip"))
    }

    fn has(table: &Table, set: &str, element: &str) -> bool {
        table.sets[&set[1..]].elements.lines().any(|line| line == element)
    }

    fn braces<'a>(words: &'a [&'a str]) -> (&'a [&'a str], &'a [&'a str]) {
        let end = words.iter().position(|word| *word == "}").unwrap();
        (&words[..end], &words[end + 1..])
    }

    fn rule(table: &Table, words: &[&str], packet: Packet) -> Option<bool> {
        let inside = |range: &str, ip: IpAddr| {
            range.parse::<IpNet>().map_or_else(|_| range == ip.to_string(), |net| net.contains(&ip))
        };
        let (holds, rest) = match words {
            ["accept"] => return Some(true),
            ["drop"] => return Some(false),
            ["jump", name] => return chain(table, name, packet),
            ["ct" | "icmpv6", ..] => return None,
            ["meta", "nfproto", family, rest @ ..] => (packet.to.is_ipv4() == (*family == "ipv4"), rest),
            ["meta", "l4proto", protocol, rest @ ..] => (packet.protocol.to_lowercase() == *protocol, rest),
            ["th", "dport", "{", rest @ ..] => {
                let (ranges, rest) = braces(rest);
                let ends = |range: &&str| range.split('-').map(|end| end.parse().unwrap()).collect::<Vec<u64>>();
                (ranges.iter().map(ends).any(|ends| (ends[0]..=ends[ends.len() - 1]).contains(&packet.port)), rest)
            }
            [header, field, "vmap", map] => {
                let start = format!("{} : jump ", address(header, field, packet)?);
                return chain(
                    table,
                    table.sets[&map[1..]].elements.lines().find_map(|line| line.strip_prefix(&start))?,
                    packet,
                );
            }
            [header, field, ".", "th", "dport", set, rest @ ..] => {
                (has(table, set, &format!("{} . {}", address(header, field, packet)?, packet.port)), rest)
            }
            [header, field, "!=", "{", rest @ ..] => {
                let (ip, (ranges, rest)) = (address(header, field, packet)?, braces(rest));
                (!ranges.iter().any(|range| inside(range, ip)), rest)
            }
            [header @ ("ip" | "ip6"), field, what, rest @ ..] => {
                let ip = address(header, field, packet)?;
                (if what.starts_with('@') { has(table, what, &ip.to_string()) } else { inside(what, ip) }, rest)
            }
            other => panic!("{other:?}"),
        };
        holds.then(|| rule(table, rest, packet))?
    }

    fn chain(table: &Table, name: &str, packet: Packet) -> Option<bool> {
        let words = |text: &'_ str| text.replace(',', "");
        table.chains[name]
            .rules
            .iter()
            .find_map(|text| rule(table, &words(text).split(' ').collect::<Vec<&str>>(), packet))
    }

    pub fn allows(tables: &Tables, packet: Packet) -> bool {
        let table = &tables["inet"];
        table
            .chains
            .iter()
            .filter(|(_, one)| !one.hook.is_empty())
            .all(|(name, _)| chain(table, name, packet) != Some(false))
    }
}

#[test]
fn the_rules_allow_what_the_policies_do_and_nothing_else() {
    let mut verdicts = [0, 0];
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let world = random::world(rng);
        let tables = world.compile();
        let all: Vec<IpAddr> = world.pods.iter().flat_map(ips).chain(OUTSIDERS.map(|ip| ip.parse().unwrap())).collect();
        for (from, to) in all.iter().flat_map(|from| all.iter().map(move |to| (*from, *to))) {
            for protocol in PROTOCOLS.into_iter().chain(["ICMP"]).filter(|_| from.is_ipv4() == to.is_ipv4()) {
                let packet = Packet { from, to, protocol, port: rng.u64(79..85) };
                let expected = reference::allows(&world, packet);
                assert_eq!(
                    kernel::allows(&tables, packet),
                    expected,
                    "seed {seed}: {packet:?}\n{:#}",
                    json!(world.policies)
                );
                verdicts[usize::from(expected)] += 1;
            }
        }
    }
    assert!(verdicts.iter().all(|count| *count > 20_000), "{verdicts:?}");
}

/// Each policy lets one app's pods be called by the next app's.
fn large(pods: usize, policies: usize) -> World {
    let app = |number: usize| json!({ "app": format!("app{}", number % policies) });
    let policy = |number: usize| {
        let ingress =
            json!([{ "from": [{ "podSelector": { "matchLabels": app(number + 1) } }], "ports": [{ "port": 80 }] }]);
        let spec =
            json!({ "podSelector": { "matchLabels": app(number) }, "policyTypes": ["Ingress"], "ingress": ingress });
        json!({ "metadata": { "namespace": "a", "name": number.to_string() }, "spec": spec })
    };
    World {
        namespaces: vec![json!({ "metadata": { "name": "a" } })],
        pods: (0..pods).map(|number| pod(number, "a", &app(number), &json!([]))).collect(),
        policies: (0..policies).map(policy).collect(),
        local: 110.min(pods),
    }
}

#[test]
fn a_pod_that_comes_elsewhere_changes_two_elements_and_one_here_its_own_chain() {
    let script = |old: &World, new: &World| nft::script("t", Some(&old.compile()), &new.compile());
    let changes = script(&large(5001, 500), &large(5002, 500));
    let verbs: Vec<&str> = changes.lines().filter(|line| !line.ends_with("witness")).map(|line| &line[..11]).collect();
    assert_eq!(verbs, ["add element"; 2], "{changes}");
    let changes = script(&large(5000, 500), &World { local: 111, ..large(5000, 500) });
    assert!(changes.lines().count() < 25 && changes.matches("flush").count() == 2, "{changes}");
}

#[test]
fn what_is_not_known_for_sure_is_closed() {
    let world = large(4, 4);
    let [own, caller] = [0, 1].map(|number| ips(&world.pods[number])[0]);
    let packet = Packet { from: caller, to: own, protocol: "TCP", port: 80 };
    let allows = |change: fn(&mut Vec<Attachment>)| {
        let mut attachments = world.attachments();
        change(&mut attachments);
        kernel::allows(&world.compile_for(&attachments).unwrap(), packet)
    };
    assert!(allows(|_| ()));
    assert!(!allows(|all| all[0].uid = "an earlier pod of this name".into()));
    assert!(!allows(|all| all[1].name = "one that has been given the address in a stale status".into()));
    assert!(!kernel::allows(&compile::closed(&world.attachments()), packet));

    let mut world = large(4, 4);
    let blocks: Value =
        (0..400).map(|n| json!({ "ipBlock": { "cidr": format!("10.{}.{}.0/24", n / 256, n % 256) } })).collect();
    let ports: Value = (0..400).map(|n| json!({ "port": format!("p{n}") })).collect();
    world.policies[0]["spec"]["ingress"] = json!([{ "from": blocks, "ports": ports }]);
    assert!(world.compile_for(&world.attachments()).unwrap_err().contains(&MAX_RULES.to_string()));
}
