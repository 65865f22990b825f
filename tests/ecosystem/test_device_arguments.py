"""Our device beside `torch.device`, as each package's `device` argument and in its `to`."""

import numpy as np
import pytest
from support import missing, need
from support.twins import assert_close, fresh, plain

import mldevices as md

torch = need("torch")
nn = torch.nn
USES = {}


def use(function):
    """Each use is named for its package, which it is given, and returns tensors that it made."""
    USES[function.__name__] = function
    return function


def weights(model):
    return list(model.parameters())


def small_bert(hf):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    hf.BertModel(hf.BertConfig(vocab_size=8, intermediate_size=8, **sizes)).save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    hf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("bert")
    return "bert"


@use
def torch__files(torch, device):
    torch.jit.script(nn.Linear(1, 1)).save("script.pt"), torch.save(torch.ones(1), "a.pt")
    return weights(torch.jit.load("script.pt", device)), torch.load("a.pt", device)


@use
def torch__modules(torch, device):
    empty = nn.Linear(1, 1, device="meta").to_empty(device=device)
    packed = nn.utils.rnn.pack_sequence([torch.ones(2)]).to(device)
    made = nn.utils.skip_init(nn.Linear, 1, 1, device=device)
    return str(empty.weight.device), packed.data, str(made.weight.device)


@use
def transformers__tokenizer(hf, device):
    batch = hf.AutoTokenizer.from_pretrained(small_bert(hf))(["a"], return_tensors="pt")
    sent = need("accelerate.utils").send_to_device(batch.copy(), device)
    return (
        dict(sent),
        dict(batch.to(device)),
        dict(hf.BatchFeature({"x": torch.ones(1)}).to(device)),
    )


@use
def transformers__pipeline(hf, device):
    pipeline = hf.pipeline("feature-extraction", small_bert(hf), device=device)
    return pipeline("a"), weights(pipeline.model)


@use
def transformers__device_map(hf, device):
    return weights(hf.AutoModel.from_pretrained(small_bert(hf), device_map=device))


@use
def sentence_transformers(package, device):
    model = package.SentenceTransformer(small_bert(need("transformers")), device=device)
    return model.encode(["a"], convert_to_tensor=True, device=device)


@use
def accelerate(package, device):
    model = nn.Linear(1, 1)
    package.utils.set_module_tensor_to_device(model, "weight", device)
    dispatched = package.dispatch_model(nn.Sequential(nn.Linear(1, 1)), {"": device})
    offloaded = package.cpu_offload(nn.Linear(1, 1), execution_device=device)
    return model.weight, weights(dispatched), offloaded(torch.ones(1))


@use
def diffusers(package, device):
    scheduler = package.DDPMScheduler()
    scheduler.set_timesteps(2, device=device)
    model = package.UNet1DModel(block_out_channels=(32, 32, 32))
    pipeline = package.DanceDiffusionPipeline(model, scheduler).to(device)
    noise = package.utils.torch_utils.randn_tensor((1,), torch.Generator(), device=device)
    return scheduler.timesteps, str(pipeline.device), noise


@use
def peft(package, device):
    config = package.LoraConfig(r=1, target_modules=["0"])
    package.get_peft_model(nn.Sequential(nn.Linear(1, 1)), config).save_pretrained("adapter")
    model = package.PeftModel.from_pretrained(
        nn.Sequential(nn.Linear(1, 1)), "adapter", torch_device="cpu"
    )
    return weights(model.to(device))


@use
def lightning(package, device):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

    model, batch = Model().to(device), {"x": torch.ones(1)}
    torch.save({"state_dict": Model().state_dict(), "pytorch-lightning_version": "2.6.0"}, "a.ckpt")
    loaded = Model.load_from_checkpoint("a.ckpt", map_location=device)
    moved = package.fabric.utilities.move_data_to_device(batch, device)
    return repr(model.device), weights(loaded), moved


@use
def tensordict(package, device):
    made = package.TensorDict({"x": torch.ones(1)}, device=device)
    return made["x"], repr(made.device), package.TensorDict({"x": torch.ones(1)}).to(device)["x"]


@use
def torchrl(_, device):
    data = need("torchrl.data")
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(2, device=device))
    buffer.extend(torch.ones(2, 1, device=device))
    return data.Unbounded(1, device=device).zero(), data.Unbounded(1).to(device).zero(), buffer[0]


@use
def torch_geometric(package, device):
    data = package.data.Data(x=torch.ones(1, 1))
    moved = package.transforms.ToDevice(device)(data.clone())
    return moved.x, data.to(device).x, package.utils.erdos_renyi_graph(2, 1).to(device)


@use
def monai(package, device):
    image = package.data.MetaTensor(torch.ones(1, 2))
    made = package.transforms.ToDevice(device)(image), image.to(device)
    typed = package.transforms.EnsureType(device=device, track_meta=False)(np.ones(1))
    return [x.as_tensor() for x in made], typed


@use
def torchmetrics(package, device):
    metric = package.MeanMetric().to(device)
    return metric(torch.ones(2, device=device)), repr(metric.device)


@use
def kornia(package, device):
    grid = package.geometry.create_meshgrid(2, 2, device=device)
    crop = package.augmentation.RandomCrop((1, 1)).to(device)
    return grid, crop(torch.ones(1, 1, 2, 2, device=device))


@use
def mmengine(_, device):
    sample = need("mmengine.structures").InstanceData(x=torch.ones(1))
    preprocessor = need("mmengine.model").BaseDataPreprocessor().to(device)
    return sample.to(device).x, preprocessor({"x": torch.ones(1)})


@use
def skorch(package, device):
    net = package.NeuralNetRegressor(nn.Linear(1, 1), device=device, train_split=None, verbose=0)
    x = np.ones((2, 1), "float32")
    return net.fit(x, x, epochs=1).predict(x).tolist(), weights(net.module_)


@use
def stable_baselines3(package, device):
    return weights(package.PPO("MlpPolicy", "CartPole-v1", device=device, seed=0).policy)


@use
def keras(package, device):
    with package.device(str(device) if isinstance(device, torch.device) else device):
        return package.ops.ones(1)


@use
def gpytorch(package, device):
    lazy = need("linear_operator.operators").DiagLinearOperator(torch.ones(2))
    return weights(package.kernels.RBFKernel().to(device)), lazy.to(device=device).to_dense()


@use
def botorch(package, device):
    draws = package.utils.sampling.draw_sobol_normal_samples(1, 2, device=device, seed=0)
    return draws, need("botorch.test_functions").Branin().to(device).bounds


@use
def e3nn(_, device):
    o3 = need("e3nn.o3")
    return o3.wigner_3j(1, 1, 0, device=device), weights(o3.Linear("0e", "0e").to(device))


@use
def geoopt(package, device):
    ball = package.PoincareBall().to(device)
    return ball.origin(2, device=device).data, package.Sphere().random(2, device=device).data


@use
def pyro(_, device):
    return weights(need("pyro.nn").PyroModule[nn.Linear](1, 1, device=device).to(device))


@use
def opacus(package, device):
    return weights(package.GradSampleModule(nn.Linear(1, 1)).to(device))


@use
def bitsandbytes(package, device):
    return weights(package.nn.Linear4bit(64, 1, device=device))[0].data


@use
def hqq(_, device):
    core = need("hqq.core.quantize")
    config = core.BaseQuantizeConfig(nbits=8, group_size=8)
    return core.HQQLinear(nn.Linear(8, 8), config, compute_dtype=torch.float32, device=device).W_q


@use
def torchao(_, device):
    quantization, model = need("torchao.quantization"), nn.Sequential(nn.Linear(8, 8))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), device=device)
    return model(torch.ones(1, 8, device=device))


@use
def optimum(_, device):
    quanto, model = need("optimum.quanto"), nn.Sequential(nn.Linear(8, 8))
    quanto.quantize(model, weights=quanto.qint8), quanto.freeze(model)
    return model.to(device)(torch.ones(1, 8, device=device))


@use
def zuko(package, device):
    return weights(package.flows.MAF(2).to(device))


@use
def normflows(package, device):
    return weights(package.distributions.DiagGaussian(2).to(device))


@use
def snntorch(package, device):
    return package.Leaky(beta=0.5).to(device)(torch.ones(1, device=device))


@use
def x_transformers(package, device):
    return weights(package.Decoder(dim=8, depth=1).to(device))


@use
def vector_quantize_pytorch(package, device):
    return list(package.VectorQuantize(dim=2, codebook_size=2).to(device).buffers())


@use
def datasets(package, device):
    return package.Dataset.from_dict({"x": [[1]]}).with_format("torch", device=device)[0]


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", USES)
def test_ours_works_wherever_torchs_does(name, place, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    package = need(name.partition("__")[0])
    ours = md.as_device(place)
    if (name, place) == ("transformers__device_map", "sim:0"):
        pytest.skip("it has a list of types of device, so torch's own is refused too")
    expected = plain(fresh(lambda: USES[name](package, torch.device(place))))
    assert place in str(expected)
    assert_close(plain(fresh(lambda: USES[name](package, ours))), expected)


def test_safetensors_which_takes_only_a_name():
    files = need("safetensors.torch")
    files.save_file({"w": torch.ones(1)}, "w.safetensors")
    assert files.load_file("w.safetensors", device=md.cpu_device())["w"].tolist() == [1]


SCRIPT = """
import argparse, torch, transformers

parser = argparse.ArgumentParser()
parser.add_argument("--device", type=torch.device)
args = parser.parse_args(["--device", place])
device, name = args.device, "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

def start():
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(device)
    return model, torch.optim.AdamW(model.parameters(), 1e-4)

def train(model, optimizer):
    for _ in range(2):
        batch = tokenizer(["Good.", "Very bad."], padding=True, return_tensors="pt").to(device)
        loss = model(**batch, labels=torch.tensor([1, 0], device=device)).loss
        assert loss.device == device
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())

losses, (model, optimizer) = [], start()
train(model, optimizer)
state = {"args": vars(args), "model": model.state_dict(), "optimizer": optimizer.state_dict()}
torch.save(state, "run.pt")
state, (model, optimizer) = torch.load("run.pt", map_location=device), start()
assert state["args"]["device"] == device
model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
train(model, optimizer)
pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=device)
answer = pipeline("Good.")
"""


@pytest.mark.model
def test_a_hugging_face_script_with_one_line_changed():
    theirs, ours = {"place": "cpu"}, {"place": "sim", "as_device": md.as_device}
    try:
        exec(SCRIPT, theirs)
    except OSError as error:
        missing("models", f"MiniLM could not be downloaded: {error}")
    exec(SCRIPT.replace("type=torch.device", "type=as_device"), ours)
    assert str(ours["model"].device) == "sim:0" and theirs["losses"][-1] < theirs["losses"][0]
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
    assert ours["answer"][0]["score"] == pytest.approx(theirs["answer"][0]["score"], rel=1e-5)
