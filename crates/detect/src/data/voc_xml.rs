//! The parser of a Pascal VOC XML file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_config::Size;
use baton_data::text;
use roxmltree::{Document, Node, ParsingOptions};

use super::enclose_rotated_box;
use crate::boxes::has_area;
use crate::{Corners, ObjectKind};

pub struct Annotation {
    pub file_name: String,
    /// A side that is not stated is 0.
    pub size: Size,
    /// Each object's class, kind, and corners in pixels from 0.
    pub objects: Vec<(String, ObjectKind, Corners)>,
}

pub fn read_annotation(path: &Path) -> Result<Annotation> {
    parse_annotation(&text::read(path)?).with_context(|| path.display().to_string())
}

fn find_children<'a>(node: Node<'a, 'a>, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    node.children()
        .filter(move |child| child.tag_name().name().eq_ignore_ascii_case(name))
}

/// The text of the first child named `name`, which is empty if there is none.
fn get_child_text(node: Node, name: &str) -> String {
    let text_nodes = find_children(node, name)
        .take(1)
        .flat_map(|child| child.children());
    text_nodes
        .filter(Node::is_text)
        .filter_map(|text_node| text_node.text())
        .collect::<String>()
        .trim()
        .into()
}

fn parse_number(node: Node, name: &str) -> Result<f32> {
    let text = get_child_text(node, name);
    let number = text.parse().ok().filter(|number: &f32| number.is_finite());
    number.with_context(|| format!("<{name}> is {text:?}; expected a number such as 48 or 48.5"))
}

fn parse_annotation(xml: &str) -> Result<Annotation> {
    // A few kilobytes of entities can expand to gigabytes.
    ensure!(
        !xml.contains("<!ENTITY"),
        "the file declares an <!ENTITY>; replace each reference with its text"
    );
    let options = ParsingOptions {
        allow_dtd: true,
        ..ParsingOptions::default()
    };
    let document =
        Document::parse_with_options(xml.trim_start(), options).context("not valid XML")?;
    let root = document.root_element();
    let name = root.tag_name().name();
    ensure!(
        name.eq_ignore_ascii_case("annotation"),
        "the root element is <{name}>; expected VOC's <annotation>"
    );
    let describe_node = |node: Node| {
        let line = xml.lines().count() - xml.trim_start()[node.range().start..].lines().count() + 1;
        anyhow!("the <{}> at line {line}", node.tag_name().name())
    };
    let parse_side = |name| match find_children(root, "size")
        .find(|&size| !get_child_text(size, name).is_empty())
    {
        Some(size) => parse_number(size, name).with_context(|| describe_node(size)),
        None => Ok(0.0),
    };
    let objects = find_children(root, "object")
        .map(|node| parse_object(node).with_context(|| describe_node(node)));
    Ok(Annotation {
        file_name: get_child_text(root, "filename"),
        size: Size {
            height: parse_side("height")? as usize,
            width: parse_side("width")? as usize,
        },
        objects: objects.collect::<Result<_>>()?,
    })
}

/// Only direct children are read, so the boxes of a person's `part`s are not.
fn parse_object(node: Node) -> Result<(String, ObjectKind, Corners)> {
    let name = get_child_text(node, "name");
    ensure!(!name.is_empty(), "the object has no <name>");
    let kind = match &*get_child_text(node, "difficult").to_lowercase() {
        "" | "0" | "0.0" | "false" | "unspecified" => ObjectKind::Regular,
        "1" | "1.0" | "true" => ObjectKind::Difficult,
        other => bail!("<difficult> is {other:?}; expected 0 or 1"),
    };
    let box_node = find_children(node, "bndbox")
        .next()
        .context("the object has no <bndbox>")?;
    let [left, top, right, bottom] =
        ["xmin", "ymin", "xmax", "ymax"].map(|edge| parse_number(box_node, edge));
    let mut corners = [left?, top?, right?, bottom?];
    // VOC counts pixels from 1 and includes the last. A click without a drag stays an empty box.
    if has_area(corners) {
        corners[0] -= 1.0;
        corners[1] -= 1.0;
        let mut attributes =
            find_children(node, "attributes").flat_map(|list| find_children(list, "attribute"));
        if let Some(rotation) =
            attributes.find(|&attribute| get_child_text(attribute, "name") == "rotation")
        {
            corners = enclose_rotated_box(corners, parse_number(rotation, "value")?);
        }
    }
    Ok((name, kind, corners))
}
