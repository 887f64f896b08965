//! A record's `data.pyd`: a pickled list with a dict for each person.

use anyhow::{Context, Result, bail, ensure};
use baton_pickle::{Pickle, Value};

use crate::{Person, SCALE_PIXELS, Skeleton};

/// The maximum number of people in one record.
const MAX_PERSON_COUNT: usize = 10_000;

/// A person, and the reprojection loss of its fitted pose.
pub struct FittedPerson {
    pub person: Person,
    pub reprojection_loss: Option<f64>,
}

pub fn parse_people(bytes: &[u8], skeleton: &Skeleton) -> Result<Vec<Result<FittedPerson>>> {
    let pickle = Pickle::parse(bytes)?;
    Ok(list_people(&pickle)?
        .map(|dict| parse_dict(dict, skeleton))
        .collect())
}

pub fn parse_person(
    bytes: &[u8],
    person_index: usize,
    skeleton: &Skeleton,
) -> Result<FittedPerson> {
    let pickle = Pickle::parse(bytes)?;
    let dict = list_people(&pickle)?.nth(person_index);
    parse_dict(dict.context("the list has no such person")?, skeleton)
}

fn list_people<'p>(pickle: &'p Pickle) -> Result<impl Iterator<Item = Value<'p>>> {
    let people = pickle.root().items()?;
    ensure!(
        people.len() <= MAX_PERSON_COUNT,
        "it lists more than {MAX_PERSON_COUNT} people"
    );
    Ok(people)
}

fn parse_dict(dict: Value, skeleton: &Skeleton) -> Result<FittedPerson> {
    let get_value = |key: &str| dict.get(key).filter(|value| !value.is_none());
    let read_flag = |key: &str| {
        let number = get_value(key).map_or(Ok(1.0), Value::to_f64);
        number
            .map(|number| number > 0.0)
            .with_context(|| format!("`{key}`"))
    };
    // A label without a `has_*` flag counts as present.
    let has_label =
        |key: &str| anyhow::Ok(get_value(key).is_some() && read_flag(&format!("has_{key}"))?);

    let scale = match dict
        .get_required("scale")?
        .to_small_array()
        .context("`scale`")?
        .to_f32_vec()[..]
    {
        [side] => [side; 2],
        [width, height] => [width, height],
        ref other => bail!("`scale` has {} numbers, expected 1 or 2", other.len()),
    };
    let extent = scale.map(|side| side * SCALE_PIXELS);
    let mut person = Person::unlabeled(skeleton, read_rows(dict, "center", 1)?[0], extent);
    person.is_right = !skeleton.is_one_sided || read_flag("right")?;
    person.keypoints_2d = read_rows(dict, "keypoints_2d", skeleton.keypoint_count())?;
    if get_value("keypoints_3d").is_some() {
        person.keypoints_3d = read_rows(dict, "keypoints_3d", skeleton.keypoint_count())?;
    }
    let pose = format!("{}_pose", skeleton.name);
    if has_label(&pose)? {
        person.pose = Some(read_rows(dict, &pose, skeleton.joint_count())?);
    }
    if has_label("betas")? {
        let stored_count =
            (dict.get_required("betas")?.to_small_array()).map_or(0, |array| array.len());
        let read_count = match skeleton.accepts_beta_count(stored_count) {
            true => stored_count,
            false => skeleton.beta_count,
        };
        let betas = person
            .betas
            .insert(read_values(dict, "betas", 1, read_count)?);
        betas.resize(skeleton.beta_count, 0.0);
    }
    let loss = || {
        get_value("extra_info")?
            .get("fitting_loss")?
            .get("reprojection_loss")
    };
    let loss = loss().filter(|loss| !loss.is_none()).map(Value::to_f64);
    Ok(FittedPerson {
        person,
        reprojection_loss: loss.transpose().context("`reprojection_loss`")?,
    })
}

fn read_rows<const WIDTH: usize>(
    dict: Value,
    key: &str,
    count: usize,
) -> Result<Vec<[f32; WIDTH]>> {
    Ok(read_values(dict, key, count, WIDTH)?.as_chunks().0.to_vec())
}

/// The array at `key`, whose shape is `[count, width]` or `[count * width]`.
fn read_values(dict: Value, key: &str, count: usize, width: usize) -> Result<Vec<f32>> {
    let array = dict
        .get_required(key)?
        .to_small_array()
        .with_context(|| format!("`{key}`"))?;
    let (shape, len) = (array.shape(), count * width);
    ensure!(
        array.len() == len
            && shape
                .last()
                .is_some_and(|&last| last == width || last == len),
        "`{key}` has the shape {shape:?}, expected [{count}, {width}]"
    );
    Ok(array.to_f32_vec())
}
