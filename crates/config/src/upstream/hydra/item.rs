//! One item of a `defaults` list: which files it names, and where their keys go.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::files::ConfigSource;
use crate::keys::ROOT_KEYS;
use crate::node::{Node, Value, join_key};
use crate::schema::find_key;

/// The location of a list in Hydra's directory tree and in the config.
#[derive(Default)]
pub(super) struct ListContext {
    /// The path of its file's group, from the root directory.
    group: String,
    /// The search path for the files that it names.
    directories: Vec<PathBuf>,
    /// The same for names with a leading slash.
    root_directories: Vec<PathBuf>,
    /// The dotted key under which its file's keys go.
    pub package: String,
}

impl ListContext {
    /// The context of the config itself, which may be several directories below the root.
    pub fn for_root(directory: Option<PathBuf>) -> Self {
        let list_ancestors = |directory: &PathBuf| {
            ["", "..", "../..", "../../.."].map(|relative| directory.join(relative))
        };
        Self {
            root_directories: directory.iter().flat_map(list_ancestors).collect(),
            directories: Vec::from_iter(directory),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ItemKind {
    /// `[DIRECTORY/]NAME[@PACKAGE]`
    File,
    /// `[optional] GROUP[@PACKAGE]: NAME`
    Group,
    /// `override GROUP[@PACKAGE]: NAME`
    Override,
}

#[derive(Clone)]
pub(super) struct Item {
    pub kind: ItemKind,
    pub is_optional: bool,
    /// The path of its files' directory, from the root.
    pub group: String,
    /// The group with its `@PACKAGE`, by which another choice is made for it.
    pub label: String,
    /// A file's name, a list of them, or null.
    pub names: Node,
    directories: Vec<PathBuf>,
    root_directories: Vec<PathBuf>,
    /// The packages of its list, of its group, and after its `@`.
    parent_package: String,
    default_package: String,
    explicit_package: Option<String>,
}

impl Item {
    pub fn read(node: &Node, context: &ListContext) -> Result<Self> {
        let mut entries = node.entries();
        match (node.as_text(), entries.next(), entries.next()) {
            (Some(text), ..) => {
                let (path, package) = text.split_at(text.find('@').unwrap_or(text.len()));
                let (directory, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
                let name = Value::from_plain_scalar(name).into_node(&node.origin);
                Ok(Self {
                    kind: ItemKind::File,
                    ..Self::new(&format!("{directory}{package}"), name, context)
                })
            }
            (_, Some((label, names)), None) => Ok(Self::new(label, names.clone(), context)),
            _ if node.is_null() => Ok(Self::new("", node.clone(), context)),
            _ => Err(node
                .build_mismatch_error("defaults", "one `NAME` or `GROUP: NAME` after each dash")),
        }
    }

    pub fn new(label: &str, names: Node, context: &ListContext) -> Self {
        let has_keyword = |keyword| label.split(' ').rev().skip(1).any(|word| word == keyword);
        let target = label.rsplit(' ').next().unwrap_or(label);
        let (path, package) = target.split_at(target.find('@').unwrap_or(target.len()));
        let (parent_group, directories) = match path.starts_with('/') {
            true => ("", &context.root_directories),
            false => (context.group.as_str(), &context.directories),
        };
        let path = path.trim_matches('/');
        let group = format!("{parent_group}/{path}")
            .trim_matches('/')
            .to_owned();
        Self {
            kind: if has_keyword("override") {
                ItemKind::Override
            } else {
                ItemKind::Group
            },
            is_optional: has_keyword("optional"),
            label: format!("{group}{package}"),
            group,
            names,
            directories: directories
                .iter()
                .map(|directory| directory.join(path))
                .collect(),
            root_directories: context.root_directories.clone(),
            parent_package: context.package.clone(),
            default_package: resolve_package(&context.package, path),
            explicit_package: (package.strip_prefix('@'))
                .map(|package| resolve_package(&context.package, package)),
        }
    }

    /// Hydra's built-in groups configure its logging and launchers.
    pub fn is_hydra_group(&self) -> bool {
        self.group.split('/').next() == Some("hydra")
    }

    /// The path of the file named `name`, from the root.
    pub fn format_path(&self, name: &str) -> String {
        Path::new(&self.group).join(name).display().to_string()
    }

    /// The file named `name`, and the directory of the group that contains it.
    pub fn find_file(&self, name: &str) -> Option<(ConfigSource, &Path)> {
        let file = format!("{name}{}", if is_yaml(name) { "" } else { ".yaml" });
        (self.directories.iter()).find_map(|directory| {
            Some((
                ConfigSource::from_path(directory.join(&file))?,
                &**directory,
            ))
        })
    }

    /// The names of the files in its group.
    pub fn list_options(&self) -> Vec<String> {
        let files = (self.directories.iter())
            .flat_map(|directory| directory.read_dir().into_iter().flatten());
        let mut names: Vec<_> = files
            .filter_map(|file| file.ok()?.file_name().into_string().ok())
            .filter(|name| is_yaml(name))
            .collect();
        names.sort();
        names.dedup();
        names
    }

    /// The context of the result of [`find_file`](Self::find_file), whose `text` was parsed into `file`.
    pub fn create_child_context(
        &self,
        source: &ConfigSource,
        directory: &Path,
        text: &str,
        file: &Node,
    ) -> ListContext {
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let header = lines
            .map_while(|line| line.strip_prefix('#'))
            .find_map(|comment| comment.trim().strip_prefix("@package"))
            .map(str::trim)
            .filter(|&header| header != "_group_");
        // Hydra would put them under the name of the file's directory, where nothing reads them.
        let has_sections = self.kind == ItemKind::File
            && file
                .entries()
                .any(|(name, _)| find_key(&ROOT_KEYS, name).is_some());
        let default_package = if has_sections {
            &self.parent_package
        } else {
            &self.default_package
        };
        ListContext {
            group: self.group.clone(),
            directories: [directory.into()]
                .into_iter()
                .chain(source.directory())
                .collect(),
            root_directories: self.root_directories.clone(),
            package: (self.explicit_package.clone())
                .or(header.map(|header| resolve_package("", header)))
                .unwrap_or_else(|| default_package.clone()),
        }
    }
}

fn is_yaml(name: &str) -> bool {
    name.ends_with(".yaml") || name.ends_with(".yml")
}

/// The dotted key that `package` denotes inside `parent`.
fn resolve_package(parent: &str, package: &str) -> String {
    (package.split(['.', '/'])).fold(parent.into(), |path, part| match part {
        "_global_" => String::new(),
        "" | "_here_" => path,
        _ => join_key(&path, part),
    })
}
