//! The layout of a sample's label row: three counts, the objects, and each prior's target.

use burn::tensor::Tensor;

use crate::coding::{BoxCoder, OutputEncoding};
use crate::{Corners, Match, Object, ObjectKind};

/// The number of matched priors.
pub const POSITIVE_COUNT_COLUMN: usize = 0;
/// The number of negatives that hard negative mining selects.
const NEGATIVE_COUNT_COLUMN: usize = 1;
const OBJECT_COUNT_COLUMN: usize = 2;
const HEADER_LEN: usize = 3;
/// An object's class, kind and corners.
const OBJECT_LEN: usize = 6;
/// The kinds, in the order of their declaration.
const KINDS: [ObjectKind; 3] = [
    ObjectKind::Regular,
    ObjectKind::Difficult,
    ObjectKind::Crowd,
];

/// The training targets of a batch.
pub struct Targets {
    /// `[batch, 1]`: the number of hard negatives to select.
    pub negative_count: Tensor<2>,
    /// `[batch, priors]`: each prior's target column of the logits.
    pub columns: Tensor<2>,
    /// `[batch, priors]`: 1 for a matched prior, 0 for the background, and -1 for an ignored one.
    pub match_flags: Tensor<2>,
    /// `[batch, priors * 4]`
    pub offsets: Tensor<2>,
}

#[derive(Clone, Copy)]
pub struct TargetLayout {
    pub max_objects: usize,
}

impl TargetLayout {
    fn targets_offset(self) -> usize {
        HEADER_LEN + self.max_objects * OBJECT_LEN
    }

    pub fn len(self, prior_count: usize) -> usize {
        self.targets_offset() + 6 * prior_count
    }

    /// Overwrites `row`. `negative_ratio` is the number of negatives per matched prior.
    pub fn write_row(
        self,
        row: &mut [f32],
        objects: &[Object],
        priors: &[Corners],
        matches: &[Match],
        encoding: &OutputEncoding,
        negative_ratio: f64,
    ) {
        row.fill(0.0);
        let (prefix, rest) = row.split_at_mut(self.targets_offset());
        for (record, object) in prefix[HEADER_LEN..]
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(objects)
        {
            let [left, top, right, bottom] = object.corners;
            *record = [
                object.class as f32,
                f32::from(object.kind as u8),
                left,
                top,
                right,
                bottom,
            ];
        }
        let (columns, rest) = rest.split_at_mut(priors.len());
        let (match_flags, offsets) = rest.split_at_mut(priors.len());
        columns.fill(encoding.background_column as f32);
        let (mut positive_count, mut background_count) = (0, 0);
        for (prior, matched) in matches.iter().enumerate() {
            match *matched {
                Match::Background => background_count += 1,
                Match::Ignored => match_flags[prior] = -1.0,
                Match::Object(index) => {
                    let Object { class, corners, .. } = objects[index];
                    (columns[prior], match_flags[prior]) =
                        (encoding.class_to_label(class) as f32, 1.0);
                    offsets.as_chunks_mut().0[prior] =
                        encoding
                            .code_type
                            .encode(priors[prior], encoding.variance, corners);
                    positive_count += 1;
                }
            }
        }
        prefix[POSITIVE_COUNT_COLUMN] = positive_count as f32;
        prefix[NEGATIVE_COUNT_COLUMN] =
            background_count.min((negative_ratio * f64::from(positive_count)) as usize) as f32;
        prefix[OBJECT_COUNT_COLUMN] = objects.len() as f32;
    }

    pub fn read_objects(row: &[f32]) -> Vec<Object> {
        let records =
            &row[HEADER_LEN..].as_chunks::<OBJECT_LEN>().0[..row[OBJECT_COUNT_COLUMN] as usize];
        let parse_object = |&[class, kind, ref corners @ ..]: &[f32; OBJECT_LEN]| Object {
            class: class as usize,
            kind: KINDS[kind as usize],
            corners: *corners,
        };
        records.iter().map(parse_object).collect()
    }

    /// `rows` is `[batch, len]`, written for `prior_count` priors.
    pub fn split_targets(self, rows: Tensor<2>, prior_count: usize) -> Targets {
        let narrow_field = |start: usize, len: usize| {
            rows.clone().narrow(
                1,
                self.targets_offset() + start * prior_count,
                len * prior_count,
            )
        };
        Targets {
            negative_count: rows.clone().narrow(1, NEGATIVE_COUNT_COLUMN, 1),
            columns: narrow_field(0, 1),
            match_flags: narrow_field(1, 1),
            offsets: narrow_field(2, 4),
        }
    }
}
