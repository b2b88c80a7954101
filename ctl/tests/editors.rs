//! What `billet` gives editors, shells and scripts.

mod common;

use common::billet;
use serde_json::Value;

#[test]
fn the_schema_takes_every_example_in_the_manual_and_no_misspelt_key() {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("config.json", serde_json::from_str(&billet(&["config", "schema"], b"").1).unwrap()).unwrap();
    let schema = compiler.compile("config.json", &mut schemas).unwrap();
    let check =
        |text: &str| schemas.validate(&toml::from_str::<Value>(text).unwrap(), schema).map_err(|e| format!("{e:#}"));

    let pages =
        std::fs::read_dir("../docs").unwrap().filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok());
    let manual: String = pages.collect();
    let examples: Vec<&str> = manual.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(examples.len() > 5);
    let examples = examples.into_iter().filter(|example| !example.starts_with("# In cluster.toml"));
    for example in examples.chain([include_str!("../../tests/fixtures/v1/billet.toml")]) {
        assert_eq!(check(example), Ok(()), "{example}");
    }
    for wrong in ["node.nmae = 'a'", "image.sets = ['smb']", "[[network.links]]\nmtu = 'x'", "network.links.a.mut = 1"]
    {
        assert!(check(&format!("version = 1\n{wrong}")).is_err(), "{wrong}");
    }
    assert!(check("").is_err() && check("version = 2").is_err());
}

#[test]
fn a_static_pod_is_checked_as_far_as_kubelet_would_pass_over_it() {
    let pod = "apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec: {containers: [{name: a}]}";
    for (manifest, cause) in [
        (pod.to_owned(), ""),
        (String::new(), ""),
        (pod.replace("Pod", "Deployment"), "expected a v1 Pod"),
        (pod.replace("containers", "container"), "has no spec.containers"),
        (format!("{pod}\n---\n{pod}"), "not 2 objects"),
        (pod.replace('}', ""), "its manifest"),
    ] {
        let config = format!("version = 1\nstatic_pods.a = '''\n{manifest}'''");
        let (status, json, _) = billet(&["config", "check", "-", "--json"], config.as_bytes());
        let json: Value = serde_json::from_str(&json).unwrap();
        let error = json["error"].as_str().unwrap_or_default();
        assert_eq!((status == 0, json["valid"] == true), (cause.is_empty(), cause.is_empty()), "{json}");
        assert!(cause.is_empty() || (error.contains(":2: static_pods.a: ") && error.contains(cause)), "{error}");
    }
}

#[test]
fn shells_complete_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (status, script, _) = billet(&["completions", shell], b"");
        assert!(status == 0 && script.contains("doctor") && script.contains("rescue-key"), "{shell}");
    }
}

#[test]
fn a_damaged_rescue_key_is_not_quoted() {
    let file = include_str!("../../tests/fixtures/v1/rescue/key.json");
    let seed = serde_json::from_str::<Value>(file).unwrap()["seed"].as_str().unwrap().to_owned();
    for damaged in [file.replace(&seed, &seed.to_lowercase()), file.replace(&format!("{seed}\""), &seed)] {
        let (status, _, errors) = billet(&["status", "a", "--rescue-key", "-"], damaged.as_bytes());
        assert!(status == 1 && errors.contains("standard input") && !errors.contains(&seed), "{errors}");
    }
}
