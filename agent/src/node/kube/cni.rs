//! The built-in pod network: a bridge with the Node's pod ranges, host ports, and masquerading for IPv4.

use ipnet::IpNet;

pub const BRIDGE: &str = "cni0";
/// Where containerd puts the filled-in template, unless there already is a configuration.
pub const GENERATED: &str = "/etc/cni/net.d/10-containerd-net.conflist";

/// containerd fills this in when kubelet tells it the Node's pod ranges.
pub const TEMPLATE: &str = r#"{
  "cniVersion": "1.0.0",
  "name": "billet",
  "plugins": [
    {
      "type": "bridge", "bridge": "cni0", "isGateway": true, "forceAddress": true, "hairpinMode": true,
      "ipam": {
        "type": "host-local",
        "ranges": [{{range $i, $range := .PodCIDRRanges}}{{if $i}}, {{end}}[{"subnet": "{{$range}}"}]{{end}}],
        "routes": [{{range $i, $route := .Routes}}{{if $i}}, {{end}}{"dst": "{{$route}}"}{{end}}]
      }
    },
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
"#;

/// An nftables script that gives IPv4 traffic from pods the node's address, unless it is for other pods.
pub fn masquerade(pod_ranges: &[IpNet]) -> String {
    let spared: String =
        pod_ranges.iter().filter(|range| range.addr().is_ipv4()).map(|range| format!("ip daddr != {range} ")).collect();
    format!(
        "add table ip billet\n\
         flush table ip billet\n\
         add chain ip billet postrouting {{ type nat hook postrouting priority srcnat; }}\n\
         add rule ip billet postrouting iifname \"{BRIDGE}\" oifname != \"{BRIDGE}\" {spared}masquerade\n"
    )
}
