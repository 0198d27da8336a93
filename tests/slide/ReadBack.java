import java.nio.file.Files;
import java.nio.file.Path;
import loci.common.DebugTools;
import loci.formats.ChannelSeparator;
import loci.formats.ImageReader;
import loci.formats.MetadataTools;
import loci.formats.meta.IMetadata;
import ome.units.UNITS;

/** Reads each slide with Bio-Formats. Beside it go a summary and every level's raw RGB planes. */
public class ReadBack {
  public static void main(String[] slides) throws Exception {
    DebugTools.setRootLevel("ERROR");
    for (String slide : slides) {
      IMetadata stated = MetadataTools.createOMEXMLMetadata();
      try (ChannelSeparator reader = new ChannelSeparator(new ImageReader())) {
        reader.setFlattenedResolutions(false);
        reader.setMetadataStore(stated);
        reader.setId(slide);
        Files.writeString(
            Path.of(slide + ".txt"),
            reader.getSeriesCount() + " " + reader.getResolutionCount() + " "
                + stated.getPixelsPhysicalSizeX(0).value(UNITS.MICROMETER));
        for (int level = 0; level < reader.getResolutionCount(); level++) {
          reader.setResolution(level);
          try (var planes = Files.newOutputStream(Path.of(slide + "." + level + ".raw"))) {
            for (int channel = 0; channel < 3; channel++) planes.write(reader.openBytes(channel));
          }
        }
      }
    }
  }
}
