//! Parses the text of a BVH file.

use std::iter::Zip;
use std::ops::RangeFrom;
use std::str::Lines;

use anyhow::{Context, Result, bail, ensure};
use glam::{Quat, Vec3};

/// A full-body rig with fingers and a face has about 200 joints.
pub const MAX_JOINT_COUNT: usize = 1024;
/// In seconds.
const MAX_FRAME_TIME: f32 = 1e4;
const MAX_MAGNITUDE: f32 = 1e9;
/// The length to which an error message cuts a token.
const MAX_QUOTED_CHARS: usize = 40;

#[derive(Clone, Copy)]
enum Channel {
    /// Replaces this component of the offset.
    Position(usize),
    /// In degrees, about this axis.
    Rotation(usize),
}

pub struct Joint {
    pub name: String,
    /// Always an earlier joint.
    pub parent: Option<usize>,
    /// The position relative to the parent.
    pub offset: Vec3,
    channels: Vec<Channel>,
}

pub struct Clip {
    pub joints: Vec<Joint>,
    /// In seconds.
    pub frame_time: f32,
    pub frame_count: usize,
    /// `[frames, channels]`
    values: Vec<f32>,
}

/// A joint's pose in world coordinates.
#[derive(Clone, Copy)]
pub struct JointPose {
    pub rotation: Quat,
    pub position: Vec3,
}

impl Clip {
    /// Errors start with the line number.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser {
            lines: (1..).zip(text.lines()),
            rest: "",
            line_number: 1,
        };
        let clip = parser.parse_clip();
        clip.with_context(|| format!("line {}", parser.line_number))
    }

    /// The joints in `frame`, or in the rest pose for `None`.
    pub fn compute_pose(&self, frame: Option<usize>) -> Vec<JointPose> {
        let channel_count = self.values.len() / self.frame_count;
        let mut values = frame
            .map_or(&[][..], |frame| &self.values[frame * channel_count..])
            .iter();
        let mut poses: Vec<JointPose> = Vec::with_capacity(self.joints.len());
        for joint in &self.joints {
            let (mut rotation, mut position) = (Quat::IDENTITY, joint.offset);
            for (&channel, &value) in joint.channels.iter().zip(&mut values) {
                match channel {
                    Channel::Position(axis) => position[axis] = value,
                    Channel::Rotation(axis) => {
                        rotation *= Quat::from_axis_angle(Vec3::AXES[axis], value.to_radians())
                    }
                }
            }
            if let Some(parent) = joint.parent.map(|parent| poses[parent]) {
                position = parent.position + parent.rotation * position;
                rotation = parent.rotation * rotation;
            }
            poses.push(JointPose {
                rotation: rotation.normalize(),
                position,
            });
        }
        poses
    }
}

struct Parser<'a> {
    lines: Zip<RangeFrom<usize>, Lines<'a>>,
    /// The unread part of the current line.
    rest: &'a str,
    line_number: usize,
}

impl<'a> Parser<'a> {
    fn parse_clip(&mut self) -> Result<Clip> {
        self.expect_keywords(&["HIERARCHY", "ROOT"])?;
        let joints = self.parse_joints()?;
        self.expect_keywords(&["MOTION", "Frames"])?;
        let frame_count = self.parse_count("the number of frames")?;
        ensure!(frame_count > 0, "the file has no frames");
        self.expect_keywords(&["Frame", "Time"])?;
        let frame_time = parse_number(self.read_token("the frame time")?)?;
        ensure!(
            frame_time > 0.0 && frame_time < MAX_FRAME_TIME,
            "the frame time is {frame_time}, expected a positive number of seconds"
        );
        let channel_count: usize = joints.iter().map(|joint| joint.channels.len()).sum();
        let (mut values, mut parsed_count) = (Vec::new(), 0);
        while self.skip_blank_lines() {
            ensure!(
                parsed_count < frame_count,
                "`Frames` is {frame_count}, but more frames follow"
            );
            for token in std::mem::take(&mut self.rest).split_ascii_whitespace() {
                values.push(parse_number(token)?);
            }
            let value_count = values.len() - parsed_count * channel_count;
            ensure!(
                value_count == channel_count,
                "the frame has {value_count} values, but the joints have {channel_count} channels"
            );
            parsed_count += 1;
        }
        ensure!(
            parsed_count == frame_count,
            "`Frames` is {frame_count}, but the file ends after {parsed_count} frames"
        );
        Ok(Clip {
            joints,
            frame_time,
            frame_count,
            values,
        })
    }

    /// Parses from after `ROOT` to the root's closing brace.
    fn parse_joints(&mut self) -> Result<Vec<Joint>> {
        let mut joints = vec![self.parse_joint_header(None)?];
        let mut open_joint = Some(0);
        while let Some(parent) = open_joint {
            const EXPECTED: &str = "`JOINT`, `End Site` or `}`";
            let token = self.read_token(EXPECTED)?;
            match token.to_ascii_uppercase().as_str() {
                "}" => open_joint = joints[parent].parent,
                "JOINT" => {
                    ensure!(
                        joints.len() < MAX_JOINT_COUNT,
                        "the file has more than {MAX_JOINT_COUNT} joints"
                    );
                    open_joint = Some(joints.len());
                    joints.push(self.parse_joint_header(Some(parent))?);
                }
                "END" => {
                    self.read_name();
                    self.parse_offset()?;
                    self.expect_keywords(&["}"])?;
                }
                _ => bail!("expected {EXPECTED}, found {}", quote_token(token)),
            }
        }
        Ok(joints)
    }

    fn parse_joint_header(&mut self, parent: Option<usize>) -> Result<Joint> {
        let (name, offset) = (self.read_name().into(), self.parse_offset()?);
        self.expect_keywords(&["CHANNELS"])?;
        let channel_count = self.parse_count("the number of channels")?;
        ensure!(
            channel_count <= 6,
            "the joint has {channel_count} channels, expected at most 6"
        );
        let parse_channel = |_| {
            let token = self.read_token("a channel")?;
            Ok(match token.to_ascii_lowercase().as_bytes().split_first() {
                Some((axis @ b'x'..=b'z', b"position")) => Channel::Position((axis - b'x').into()),
                Some((axis @ b'x'..=b'z', b"rotation")) => Channel::Rotation((axis - b'x').into()),
                _ => bail!(
                    "expected a channel such as Xposition or Zrotation, found {}",
                    quote_token(token)
                ),
            })
        };
        let channels = (0..channel_count)
            .map(parse_channel)
            .collect::<Result<_>>()?;
        Ok(Joint {
            name,
            parent,
            offset,
            channels,
        })
    }

    fn parse_offset(&mut self) -> Result<Vec3> {
        self.expect_keywords(&["{", "OFFSET"])?;
        let mut parse_coordinate = || parse_number(self.read_token("three coordinates")?);
        Ok(Vec3::new(
            parse_coordinate()?,
            parse_coordinate()?,
            parse_coordinate()?,
        ))
    }

    fn parse_count(&mut self, expected: &str) -> Result<usize> {
        let token = self.read_token(expected)?;
        (token.parse().ok())
            .with_context(|| format!("expected {expected}, found {}", quote_token(token)))
    }

    fn expect_keywords(&mut self, keywords: &[&str]) -> Result<()> {
        for keyword in keywords {
            let token = self.read_token(&format!("`{keyword}`"))?;
            ensure!(
                token.eq_ignore_ascii_case(keyword),
                "expected `{keyword}`, found {}",
                quote_token(token)
            );
        }
        Ok(())
    }

    /// A name may contain spaces, so it extends to the end of the line or to a brace.
    fn read_name(&mut self) -> &'a str {
        let name;
        (name, self.rest) = self
            .rest
            .split_at(self.rest.find('{').unwrap_or(self.rest.len()));
        name.trim()
    }

    /// The next word or brace.
    fn read_token(&mut self, expected: &str) -> Result<&'a str> {
        ensure!(
            self.skip_blank_lines(),
            "expected {expected}, but the file ends"
        );
        let end = self
            .rest
            .find(|character| is_separator(character) || "{}".contains(character));
        let token;
        (token, self.rest) = self
            .rest
            .split_at(end.map_or(self.rest.len(), |end| end.max(1)));
        Ok(token)
    }

    /// Moves to the next token, and returns whether there is one.
    fn skip_blank_lines(&mut self) -> bool {
        loop {
            self.rest = self.rest.trim_start_matches(is_separator);
            if !self.rest.is_empty() {
                return true;
            }
            match self.lines.next() {
                Some(line) => (self.line_number, self.rest) = line,
                None => return false,
            }
        }
    }
}

/// The colons after `Frames` and `Frame Time` carry no meaning.
fn is_separator(character: char) -> bool {
    character.is_whitespace() || character == ':'
}

fn parse_number(token: &str) -> Result<f32> {
    (token
        .parse()
        .ok()
        .filter(|value: &f32| value.abs() < MAX_MAGNITUDE))
    .with_context(|| {
        format!(
            "expected a number of magnitude below {MAX_MAGNITUDE:e}, found {}",
            quote_token(token)
        )
    })
}

fn quote_token(token: &str) -> String {
    format!(
        "{:?}",
        token.chars().take(MAX_QUOTED_CHARS).collect::<String>()
    )
}
