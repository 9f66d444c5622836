//! Imports point one way: no two modules of a level depend on each other, however indirectly.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// A path from the root of its crate.
type Segments = Vec<String>;

/// The modules that each module imports.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Collects the paths into its own crate that one file names.
struct Paths {
    module: Segments,
    found: Vec<Segments>,
}

impl Paths {
    fn of(file: &Path, module: &[String]) -> Vec<Segments> {
        let syntax = syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap();
        let (module, found) = (module.to_vec(), Vec::new());
        let mut paths = Self { module, found };
        paths.visit_file(&syntax);
        paths.found
    }

    fn add(&mut self, path: Segments) {
        let mut whole = self.module.clone();
        for segment in path {
            match segment.as_str() {
                "crate" => whole.clear(),
                "super" => drop(whole.pop()),
                "self" => {}
                _ => whole.push(segment),
            }
        }
        self.found.push(whole);
    }

    fn add_tree(&mut self, mut path: Segments, tree: &UseTree) {
        match tree {
            UseTree::Path(next) => {
                path.push(next.ident.to_string());
                self.add_tree(path, &next.tree);
            }
            UseTree::Group(group) => {
                (group.items.iter()).for_each(|item| self.add_tree(path.clone(), item));
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.push(ident.to_string());
                self.add(path);
            }
            UseTree::Glob(_) => self.add(path),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(
            path.segments
                .iter()
                .map(|one| one.ident.to_string())
                .collect(),
        );
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident != "tests" {
            self.module.push(item.ident.to_string());
            visit::visit_item_mod(self, item);
            self.module.pop();
        }
    }
}

/// The paths that each child of `module`, which is in `folder`, names. Tests may import anything.
fn children(folder: &Path, module: &[String]) -> BTreeMap<String, Vec<Segments>> {
    let mut all = BTreeMap::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let child = [module, std::slice::from_ref(&name)].concat();
        let paths = match name.as_str() {
            "lib" | "tests" | "fuzzing" | "models" => continue,
            "mod" => Paths::of(&path, module),
            _ if path.is_dir() => children(&path, &child).into_values().flatten().collect(),
            _ => Paths::of(&path, &child),
        };
        all.insert(name, paths);
    }
    all
}

/// The imports among the children of a module. What that module re-exports counts as its source's.
fn graph(source: &str, module: &[&str]) -> Graph {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(source);
    let folder = root.join(module.join("/"));
    let module = Vec::from_iter(module.iter().map(|&name| name.to_owned()));
    let mut children = children(&folder, &module);
    let own = (children.remove("mod")).unwrap_or_else(|| Paths::of(&root.join("lib.rs"), &[]));
    let within = |path: &Segments| path.strip_prefix(&module[..])?.first().cloned();
    let child_of = |path: &Segments| within(path).filter(|name| children.contains_key(name));
    let owner = |path: &Segments| {
        let name = within(path)?;
        let mut exports = own.iter().filter(|export| export.last() == Some(&name));
        child_of(path).or_else(|| exports.find_map(child_of))
    };
    let imports = |(name, paths): (&String, &Vec<Segments>)| {
        let others = paths.iter().filter_map(owner).filter(|other| other != name);
        (name.clone(), others.collect())
    };
    children.iter().map(imports).collect()
}

/// What remains once the modules that import nothing have been taken away, again and again.
fn tangled(mut graph: Graph) -> Graph {
    while let Some((leaf, _)) = graph.iter().find(|(_, imports)| imports.is_empty()) {
        let leaf = leaf.clone();
        graph.remove(&leaf);
        graph
            .values_mut()
            .for_each(|imports| _ = imports.remove(&leaf));
    }
    graph
}

#[test]
fn no_modules_form_a_cycle() {
    for (source, module) in [
        ("fabric-rt/src", &[][..]),
        ("fabric-rt/src", &["reactor"]),
        ("fabric-async/src", &[]),
        ("fabric-async/src", &["net"]),
    ] {
        assert_eq!(
            tangled(graph(source, module)),
            Graph::new(),
            "in {source} {module:?}"
        );
    }
}

#[test]
fn a_cycle_would_be_noticed() {
    let mut graph = graph("fabric-rt/src", &[]);
    graph.get_mut("base").unwrap().insert("api".to_owned());
    assert!(tangled(graph).contains_key("reactor"));
}

#[test]
fn jobs_and_paged_transfers_need_only_the_public_api() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fabric-async/src");
    let paths = (["job", "transfer"].into_iter())
        .flat_map(|name| children(&source.join(name), &[name.to_owned()]).into_values())
        .flatten();
    let hidden = paths.filter(|path| path.iter().any(|name| name == "fabric_rt"));
    assert_eq!(Vec::from_iter(hidden), Vec::<Segments>::new());
}
