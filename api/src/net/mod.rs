//! Decisions about the network: node IPs, pod ranges, the mesh and netboot offers.

pub mod dhcp;
pub mod mesh;
pub mod netboot;
pub mod node_ip;
pub mod pod_ranges;

/// Ranges of ports with commas between them, in order, and with those that overlap made one.
pub fn port_list(mut ranges: Vec<(u16, u16)>) -> String {
    ranges.sort_unstable();
    ranges.dedup_by(|(first, last), (_, end)| {
        let overlaps = *first <= *end;
        *end = if overlaps { (*last).max(*end) } else { *end };
        overlaps
    });
    let range = |(first, last): (u16, u16)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    crate::text::list(ranges.into_iter().map(range))
}
