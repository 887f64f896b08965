use std::collections::HashSet;
use std::sync::Arc;

use baton_body::{Body, Camera, Synthetic, draw_mesh, export, render_scene};
use baton_config::{Size, Split};
use baton_data::Source;
use baton_data::npz::Npz;
use baton_people::Person;
use glam::{Mat3, Vec2, Vec3};
use image::RgbImage;

use crate::{assert_close, to_rotations};

const FOCAL_RATIO: f32 = 5000.0 / 224.0;

fn create_dataset(split: Split, seed: u64, len: usize) -> Synthetic {
    Synthetic::new(Arc::new(Body::builtin()), split, seed, len, FOCAL_RATIO)
}

fn load_sample(source: &Synthetic, index: usize, size: usize) -> (RgbImage, Person) {
    let (image, person) = source.load(index, Size::square(size)).unwrap();
    (image.to_rgb().unwrap(), person)
}

fn create_camera(person: &Person, focal_ratio: f32) -> Camera {
    Camera {
        focal_length: focal_ratio * person.longer_side(),
        center: person.center,
    }
}

/// The least-squares translation that takes the 3D labels to the 2D ones.
fn fit_translation(person: &Person, camera: Camera) -> Vec3 {
    let (mut normal, mut target) = (Mat3::ZERO.as_dmat3(), Vec3::ZERO.as_dvec3());
    for (pixel, point) in person.keypoints_2d.iter().zip(&person.keypoints_3d) {
        for (axis, coordinate) in pixel[..2].iter().enumerate() {
            let slope = (coordinate - camera.center[axis]) / camera.focal_length;
            let row = (Vec3::AXES[axis] - slope * Vec3::Z).as_dvec3();
            normal += glam::DMat3::from_cols(row * row.x, row * row.y, row * row.z);
            target -= row * row.dot(Vec3::from_slice(point).as_dvec3());
        }
    }
    (normal.inverse() * target).as_vec3()
}

#[test]
fn sample_depends_only_on_seed_split_and_index() {
    let sample = load_sample(&create_dataset(Split::Train, 3, 10), 7, 48);
    let longer = create_dataset(Split::Train, 3, 1000);
    assert_eq!(
        load_sample(&longer, 7, 96).1.keypoints_3d,
        sample.1.keypoints_3d
    );
    assert_eq!(load_sample(&longer, 7, 48), sample);

    let mut shapes = HashSet::new();
    for (split, seed) in [
        (Split::Train, 0),
        (Split::Train, 1),
        (Split::Val, 0),
        (Split::Val, 1),
    ] {
        let source = create_dataset(split, seed, 100);
        for index in 0..source.len() {
            assert!(
                shapes.insert(
                    load_sample(&source, index, 1)
                        .1
                        .betas
                        .unwrap()
                        .into_iter()
                        .map(f32::to_bits)
                        .collect::<Vec<_>>()
                )
            );
        }
    }
}

#[test]
fn parameters_keypoints_and_box_agree_for_any_focal_length() {
    let body = Arc::new(Body::builtin());
    for focal_ratio in [0.8, 3.0, FOCAL_RATIO, 5000.0 / 32.0] {
        let source = Synthetic::new(body.clone(), Split::Train, 0, 100, focal_ratio);
        for index in 0..source.len() {
            let (_, person) = load_sample(&source, index, 64);
            let posed_body = body.pose(
                &to_rotations(person.pose.as_ref().unwrap()),
                person.betas.as_ref().unwrap(),
            );
            assert_close(
                &posed_body.keypoints,
                &Vec::from_iter(
                    person
                        .keypoints_3d
                        .iter()
                        .map(|point| Vec3::from_slice(point)),
                ),
            );

            let camera = create_camera(&person, focal_ratio);
            let translation = fit_translation(&person, camera);
            let pixels = person
                .keypoints_2d
                .iter()
                .map(|pixel| Vec2::from_slice(pixel));
            for (point, pixel) in posed_body.keypoints.into_iter().zip(pixels.clone()) {
                assert!(camera.project(point + translation).distance(pixel) < 1e-3);
            }
            let [min, max] =
                [Vec2::min, Vec2::max].map(|pick| pixels.clone().reduce(pick).unwrap());
            assert!((1.2 * (max - min).max_element() - person.longer_side()).abs() < 1e-2);
            assert!(min.midpoint(max).distance(person.center.into()) < 1e-2);
        }
    }
}

#[test]
fn labels_match_a_silhouette_that_contrasts_with_the_background() {
    let body = Body::builtin();
    let source = create_dataset(Split::Val, 0, 40);
    let (mut sharp_edge_count, mut edges) = (0, 0);
    for index in 0..source.len() {
        let (image, person) = load_sample(&source, index, 224);
        let camera = create_camera(&person, FOCAL_RATIO);
        let translation = fit_translation(&person, camera);
        let posed_body = body.pose(
            &to_rotations(person.pose.as_ref().unwrap()),
            person.betas.as_ref().unwrap(),
        );
        let vertices: Vec<_> = posed_body
            .vertices
            .iter()
            .map(|vertex| vertex + translation)
            .collect();
        let mut mask = RgbImage::new(image.width(), image.height());
        draw_mesh(&mut mask, &body.faces, &vertices, camera);
        let is_drawn = |x, y| mask[(x, y)].0 != [0; 3];

        for (keypoint, [x, y, _]) in person.keypoints_2d.into_iter().enumerate() {
            // The tip of a nose or a toe can lie just beyond the last pixel center that it covers.
            let (x, y) = (x.round() as u32, y.round() as u32);
            let is_near = (x - 2..=x + 2).any(|x| (y - 2..=y + 2).any(|y| is_drawn(x, y)));
            assert!(
                is_near && (is_drawn(x, y) || !(1..15).contains(&keypoint)),
                "sample {index}, keypoint {keypoint}"
            );
        }
        // The outline that the labels imply is a step in the image, to the pixel.
        for (x, y, pixel) in image.enumerate_pixels().filter(|&(x, y, _)| x > 0 && y > 0) {
            for before in [(x - 1, y), (x, y - 1)] {
                if is_drawn(x, y) != is_drawn(before.0, before.1) {
                    let step = (0..3)
                        .map(|channel| pixel[channel].abs_diff(image[before][channel]))
                        .max();
                    sharp_edge_count += usize::from(step > Some(25));
                    edges += 1;
                }
            }
        }
    }
    assert!(
        sharp_edge_count * 100 > edges * 90,
        "{sharp_edge_count} of {edges}"
    );
}

#[test]
fn poses_cover_all_orientations_within_joint_limits() {
    let source = create_dataset(Split::Train, 0, 1000);
    let (mut facing_count, mut non_upright_count, mut seated_count) = (0, 0, 0);
    for index in 0..source.len() {
        let pose = load_sample(&source, index, 1).1.pose.unwrap();
        let root = to_rotations(&pose)[0];
        facing_count += usize::from(root.z_axis.z < 0.0);
        non_upright_count += usize::from(root.y_axis.y > -0.2);
        seated_count += usize::from(pose[1][0] < -1.0 && pose[2][0] < -1.0);
        for hinge in [pose[4][0], pose[5][0], -pose[18][1], pose[19][1]] {
            assert!((0.0..2.5).contains(&hinge), "sample {index}: {hinge}");
        }
    }
    assert!((430..570).contains(&facing_count), "{facing_count}");
    assert!((5..60).contains(&non_upright_count), "{non_upright_count}");
    assert!((100..400).contains(&seated_count), "{seated_count}");
}

#[test]
fn scenes_contain_one_to_four_visible_people() {
    let size = Size {
        height: 96,
        width: 160,
    };
    let mut counts = [0; 5];
    for index in 0..60 {
        let (image, boxes) = render_scene(1, Split::Train, index, size);
        assert_eq!(image.dimensions(), (160, 96));
        counts[boxes.len()] += 1;
        for b in boxes {
            assert!(b.left >= 0.0 && b.top >= 0.0 && b.right <= 160.0 && b.bottom <= 96.0);
            assert!((23.9..81.7).contains(&(b.right - b.left).max(b.bottom - b.top)));
        }
    }
    assert!(counts[0] == 0 && counts[1..].iter().all(|&count| count > 5));
    assert_eq!(
        render_scene(1, Split::Val, 3, size),
        render_scene(1, Split::Val, 3, size)
    );
    assert_ne!(
        render_scene(1, Split::Val, 3, size),
        render_scene(1, Split::Train, 3, size)
    );
}

#[test]
fn invalid_index_size_and_focal_length_are_rejected() {
    let get_load_error = |source: Synthetic, index, size| {
        source
            .load(index, Size::square(size))
            .map(drop)
            .unwrap_err()
            .to_string()
    };
    assert!(get_load_error(create_dataset(Split::Train, 0, 5), 5, 64).contains("has 5"));
    assert!(get_load_error(create_dataset(Split::Train, 0, 5), 0, 0).contains("crop size"));
    let zero_focal_length = Synthetic::new(Arc::new(Body::builtin()), Split::Train, 0, 5, 0.0);
    assert!(get_load_error(zero_focal_length, 0, 64).contains("focal length"));
}

#[test]
fn exported_files_match_the_samples() {
    let directory = tempfile::tempdir().unwrap();
    let source = create_dataset(Split::Val, 2, 3);
    let (image, person) = load_sample(&source, 2, 40);
    for (extension, tolerance) in [("png", 0), ("jpg", 5)] {
        export::write_dataset(&source, 40, directory.path(), "val", extension).unwrap();
        let npz = Npz::open(directory.path().join("val.npz")).unwrap();
        let read_last_row = |name, shape: &[usize]| {
            let shape: Vec<_> = [3].iter().chain(shape).copied().map(Some).collect();
            let values = npz.read_floats(name, &shape).unwrap().values;
            values[values.len() / 3 * 2..].to_vec()
        };
        assert_eq!(read_last_row("center", &[2]), person.center);
        assert_eq!(read_last_row("scale", &[]), [40.0]);
        assert_eq!(
            read_last_row("body_keypoints_2d", &[25, 3]),
            person.keypoints_2d[..25].as_flattened()
        );
        assert_eq!(
            read_last_row("extra_keypoints_3d", &[19, 4]),
            person.keypoints_3d[25..].as_flattened()
        );
        assert_eq!(
            read_last_row("body_pose", &[72]),
            person.pose.as_ref().unwrap().as_flattened()
        );
        assert_eq!(read_last_row("betas", &[10]), person.betas.clone().unwrap());
        assert_eq!(
            [
                read_last_row("has_body_pose", &[]),
                read_last_row("has_betas", &[])
            ],
            [[1.0]; 2]
        );

        let path = directory
            .path()
            .join("images")
            .join(&npz.read_strings("imgname").unwrap()[2]);
        let written = image::open(path).unwrap().into_rgb8();
        assert_eq!(written.dimensions(), image.dimensions());
        let error: usize = written
            .iter()
            .zip(image.iter())
            .map(|(a, b)| usize::from(a.abs_diff(*b)))
            .sum();
        assert!(error <= tolerance * image.len(), "{extension}: {error}");
    }
}
