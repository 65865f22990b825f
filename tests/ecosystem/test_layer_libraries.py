"""snnTorch, x-transformers and vector-quantize-pytorch."""

from support import need
from support.twins import agree, trained

torch = need("torch")
nn = torch.nn


def test_snntorch(way):
    def make():
        net = nn.Sequential(nn.Linear(3, 3), need("snntorch").Leaky(0.9, init_hidden=True))
        with torch.no_grad():
            net(torch.rand(2, 3))
        return net

    agree(make, lambda net: (net(way(torch.rand(2, 3))), net[1].mem), way)


def test_x_transformers(way):
    xt = need("x_transformers")

    def make():
        layers = xt.Decoder(dim=16, depth=1, heads=2, rotary_pos_emb=True)
        return xt.TransformerWrapper(num_tokens=9, max_seq_len=8, attn_layers=layers)

    agree(make, lambda net: trained(net, net(way(torch.randint(9, (2, 5)))).square().sum()), way)


def test_vector_quantize(way):
    vq = need("vector_quantize_pytorch")
    agree(lambda: vq.FSQ([3, 5], dim=4), lambda layer: layer(way(torch.rand(1, 6, 4))), way)
