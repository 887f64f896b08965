"""HMR's discriminator of poses and shapes, under upstream's module names."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu


class Discriminator(nn.Module):
    def __init__(self, joint_count: int, beta_count: int) -> None:
        """`joint_count` does not count the root."""
        super().__init__()
        self.D_conv1, self.D_conv2 = nn.Conv2d(9, 32, 1), nn.Conv2d(32, 32, 1)
        self.pose_out = nn.ModuleList(nn.Linear(32, 1) for _ in range(joint_count))
        self.betas_fc1, self.betas_fc2 = nn.Linear(beta_count, 10), nn.Linear(10, 5)
        self.betas_out = nn.Linear(5, 1)
        self.D_alljoints_fc1 = nn.Linear(32 * joint_count, 1024)
        self.D_alljoints_fc2, self.D_alljoints_out = nn.Linear(1024, 1024), nn.Linear(1024, 1)
        for tensor in self.parameters():
            if tensor.dim() > 1:
                nn.init.xavier_uniform_(tensor)
            else:
                nn.init.zeros_(tensor)

    def forward(self, rotations: Tensor, betas: Tensor) -> Tensor:
        """Maps `[rows, joints, 3, 3]` and `[rows, betas]` to scores `[rows, joints + 2]`."""
        planes = rotations.flatten(2).mT[..., None]
        features = relu(self.D_conv2(relu(self.D_conv1(planes))))[..., 0]
        scores = [layer(features[:, :, joint]) for joint, layer in enumerate(self.pose_out)]
        scores.append(self.betas_out(relu(self.betas_fc2(relu(self.betas_fc1(betas))))))
        hidden = relu(self.D_alljoints_fc2(relu(self.D_alljoints_fc1(features.flatten(1)))))
        return torch.cat([*scores, self.D_alljoints_out(hidden)], dim=1)
