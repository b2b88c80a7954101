//! The manifests that run `billet serve` in the cluster.

use serde_json::json;

/// Where hosts reach the replicas, on any control-plane node that runs one.
pub const NODE_PORT: u16 = 30443;

pub fn manifests(image: &str) -> String {
    include_str!("../../deployment.yaml").replace("IMAGE", &json!(image).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_name_stays_text() {
        let hostile = "a\"\n---\nkind: Secret # b";
        let objects = crate::operator::install::objects(&manifests(hostile)).unwrap();
        assert_eq!(objects.len(), 3);
        assert_eq!(objects[0].data["spec"]["template"]["spec"]["containers"][0]["image"], hostile);
        assert_eq!(objects[1].data["spec"]["ports"][0]["nodePort"], NODE_PORT);
    }
}
