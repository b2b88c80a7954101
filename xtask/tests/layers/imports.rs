//! Reads which modules of a crate name which others. Tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::{Item, UseTree};

/// A path from the top of a crate.
pub type Name = Vec<String>;

#[derive(Default)]
pub struct Crate {
    modules: BTreeSet<Name>,
    /// What each `use` stands for.
    aliases: BTreeMap<Name, Name>,
    /// A module, and something that it names.
    mentions: Vec<(Name, Name)>,
}

fn child(module: &[String], name: impl ToString) -> Name {
    [module, &[name.to_string()]].concat()
}

fn flatten(tree: &UseTree, prefix: &[String], leaves: &mut Vec<Name>) {
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &child(prefix, &path.ident), leaves),
        UseTree::Name(name) if name.ident != "self" => leaves.push(child(prefix, &name.ident)),
        UseTree::Rename(name) => leaves.push(child(prefix, &name.ident)),
        UseTree::Group(group) => group.items.iter().for_each(|tree| flatten(tree, prefix, leaves)),
        UseTree::Name(_) | UseTree::Glob(_) => leaves.push(prefix.to_vec()),
    }
}

/// Every `a::b::c` in the tokens, in macros too.
fn paths(tokens: TokenStream, found: &mut Vec<Name>) {
    let mut colons = 0;
    for token in tokens {
        match token {
            TokenTree::Punct(mark) if mark.as_char() == ':' => {
                colons += 1;
                continue;
            }
            TokenTree::Ident(word) if colons == 2 => found.last_mut().unwrap().push(word.to_string()),
            TokenTree::Ident(word) => found.push(vec![word.to_string()]),
            TokenTree::Group(group) => paths(group.stream(), found),
            _ => {}
        }
        colons = 0;
    }
}

fn absolute(module: &[String], path: &[String]) -> Name {
    match path.first().map(String::as_str) {
        Some("crate") => path[1..].to_vec(),
        Some("self") => absolute(module, &path[1..]),
        Some("super") => absolute(&module[..module.len() - 1], &path[1..]),
        _ => [module, path].concat(),
    }
}

fn is_for_tests(attribute: &syn::Attribute) -> bool {
    attribute.meta.require_list().is_ok_and(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

impl Crate {
    pub fn read(source: &Path) -> Self {
        let mut all = Self::default();
        let top = ["lib.rs", "main.rs"].map(|name| source.join(name)).into_iter().find(|file| file.exists());
        all.add(source, &top.unwrap(), &[]);
        all
    }

    fn add(&mut self, source: &Path, file: &Path, module: &[String]) {
        self.modules.insert(module.to_vec());
        let parsed = syn::parse_file(&std::fs::read_to_string(file).unwrap());
        for item in parsed.unwrap_or_else(|error| panic!("{}: {error}", file.display())).items {
            let mut found = Vec::new();
            match &item {
                Item::Mod(inner) if inner.attrs.iter().any(is_for_tests) => {}
                Item::Mod(inner) if inner.content.is_none() => {
                    let name = child(module, &inner.ident);
                    let place = source.join(name.join("/"));
                    let file =
                        if place.join("mod.rs").exists() { place.join("mod.rs") } else { place.with_extension("rs") };
                    self.add(source, &file, &name);
                }
                Item::Use(import) => {
                    flatten(&import.tree, &[], &mut found);
                    for path in &found {
                        self.aliases.insert(child(module, path.last().unwrap()), absolute(module, path));
                    }
                }
                _ => {
                    paths(quote::ToTokens::to_token_stream(&item), &mut found);
                    found.retain(|path| path.len() > 1 && ["crate", "super"].contains(&path[0].as_str()));
                }
            }
            self.mentions.extend(found.iter().map(|path| (module.to_vec(), absolute(module, path))));
        }
    }

    /// The module that defines something, through any re-exports.
    fn home(&self, name: &[String]) -> Name {
        let depth = (0..=name.len()).rfind(|depth| self.modules.contains(&name[..*depth])).unwrap();
        match name.get(..=depth).and_then(|item| self.aliases.get(item)) {
            Some(real) if !real.starts_with(&name[..=depth]) => self.home(real),
            _ => name[..depth].to_vec(),
        }
    }

    /// Pairs of siblings, of which the first or a part of it uses the second or a part of that.
    pub fn edges(&self) -> BTreeSet<(String, String)> {
        let mut edges = BTreeSet::new();
        for (user, name) in &self.mentions {
            let used = self.home(name);
            if let Some(fork) = user.iter().zip(&used).position(|(a, b)| a != b) {
                edges.insert((user[..=fork].join("::"), used[..=fork].join("::")));
            }
        }
        edges
    }
}
